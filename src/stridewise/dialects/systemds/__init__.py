"""The layers of SystemDS's `nn` library. Every array is a matrix, and an image is one row of C * H * W values.

Most layers have `forward` and `backward`, and those with weights also `init`. A size may be a whole float, such as 2.0.
"""

from stridewise.dialects.systemds import (
    avg_pool2d,
    avg_pool2d_builtin,
    batch_norm2d,
    conv1d,
    conv2d,
    conv2d_builtin,
    conv2d_depthwise,
    conv2d_transpose,
    conv2d_transpose_depthwise,
    global_avg_pool2d,
    lstm,
    max_pool2d,
    max_pool2d_builtin,
    rnn,
    upsample2d,
)

__all__ = [
    "avg_pool2d",
    "avg_pool2d_builtin",
    "batch_norm2d",
    "conv1d",
    "conv2d",
    "conv2d_builtin",
    "conv2d_depthwise",
    "conv2d_transpose",
    "conv2d_transpose_depthwise",
    "global_avg_pool2d",
    "lstm",
    "max_pool2d",
    "max_pool2d_builtin",
    "rnn",
    "upsample2d",
]
