"""The functions of `tf.nn`, and in `image` those of `tf.image`.

Input is (N, *space, C) unless `data_format` says otherwise. A last argument, `name`, is ignored.
"""

from stridewise.dialects.tensorflow import image
from stridewise.dialects.tensorflow._layers import depth_to_space, elu, leaky_relu, softplus, space_to_depth, top_k
from stridewise.dialects.tensorflow._windows import (
    avg_pool,
    conv1d,
    conv2d,
    conv2d_transpose,
    conv3d,
    conv3d_transpose,
    depthwise_conv2d,
    dilation2d,
    erosion2d,
    local_response_normalization,
    max_pool,
    separable_conv2d,
)

__all__ = [
    "avg_pool",
    "conv1d",
    "conv2d",
    "conv2d_transpose",
    "conv3d",
    "conv3d_transpose",
    "depth_to_space",
    "depthwise_conv2d",
    "dilation2d",
    "elu",
    "erosion2d",
    "image",
    "leaky_relu",
    "local_response_normalization",
    "max_pool",
    "separable_conv2d",
    "softplus",
    "space_to_depth",
    "top_k",
]
