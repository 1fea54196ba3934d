"""The same layer as `avg_pool2d`."""

from stridewise.dialects.systemds.avg_pool2d import backward, forward

__all__ = ["backward", "forward"]
