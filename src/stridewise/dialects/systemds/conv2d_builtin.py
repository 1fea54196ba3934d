"""The same layer as `conv2d`."""

from stridewise.dialects.systemds.conv2d import backward, forward, init

__all__ = ["backward", "forward", "init"]
