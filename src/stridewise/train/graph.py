"""The public graph, which adds training and storage to building and running."""

from stridewise.graph.base import BaseGraph


class Graph(BaseGraph):
    """Named nodes that can be run, differentiated, trained and saved."""
