"""The same layer as `max_pool2d`."""

from stridewise.dialects.systemds.max_pool2d import backward, forward

__all__ = ["backward", "forward"]
