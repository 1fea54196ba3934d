"""Where the pickles of release 0.1.0 look for a graph. It belongs to that layer, and nothing else imports it."""

from stridewise.graph import Graph, _rebuilt

__all__ = ["Graph", "_rebuilt"]
