"""What is known about a value before it is computed."""

from typing import NamedTuple

from stridewise.core.dims import Shape, Size
from stridewise.core.dtypes import DType


class Spec(NamedTuple):
    """The shape and dtype of an array, which are known before it is computed."""

    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)


def split_shape(shape: Shape, channels_last: bool) -> tuple[Size, Size, Shape]:
    """The batch, the channels and the spatial sizes of an image-like shape."""
    return (shape[0], shape[-1], shape[1:-1]) if channels_last else (shape[0], shape[1], shape[2:])


def join_shape(batch: Size, channels: Size, space: Shape, channels_last: bool) -> Shape:
    return (batch, *space, channels) if channels_last else (batch, channels, *space)


def spatial_axes(ndim: int, channels_last: bool) -> tuple[int, ...]:
    return tuple(range(1, ndim - 1) if channels_last else range(2, ndim))


def channels_last_order(ndim: int) -> tuple[int, ...]:
    """The transposition from channels first to channels last."""
    return (0, *range(2, ndim), 1)
