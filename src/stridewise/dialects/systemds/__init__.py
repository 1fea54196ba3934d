"""The layers of SystemDS's `nn` library. Every array is a matrix, and an image is one row of C * H * W values.

Each layer has `forward`, which returns `out, Hout, Wout`, and `backward`.
"""

from stridewise.dialects.systemds import avg_pool2d, conv2d, conv2d_depthwise, conv2d_transpose, max_pool2d

__all__ = ["avg_pool2d", "conv2d", "conv2d_depthwise", "conv2d_transpose", "max_pool2d"]
