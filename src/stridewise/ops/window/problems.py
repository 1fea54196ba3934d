"""The geometry of a convolution or a pooling, as every device's lowerings take it."""

from collections.abc import Sequence
from typing import NamedTuple

from stridewise.core.dims import known
from stridewise.core.dtypes import DType
from stridewise.core.spec import join_shape
from stridewise.core.window import Axis


class ConvProblem(NamedTuple):
    """A convolution from x to y. Its gradients are described by the same problem."""

    batch: int
    groups: int
    x_channels: int  # In one group, as is y_channels.
    y_channels: int
    axes: tuple[Axis, ...]
    channels_last: bool
    dtype: DType  # Of the result; inputs are converted.
    of_integers: bool = False  # Whether both factors are integers or bools. The sums must then be exact.

    @property
    def x_shape(self) -> tuple[int, ...]:
        return _shape(self, self.groups * self.x_channels, [axis.size for axis in self.axes])

    @property
    def y_shape(self) -> tuple[int, ...]:
        return _shape(self, self.groups * self.y_channels, [axis.out for axis in self.axes])

    @property
    def w_shape(self) -> tuple[int, ...]:
        return (self.groups * self.y_channels, self.x_channels, *(axis.kernel for axis in self.axes))


class PoolProblem(NamedTuple):
    """A pooling from x to y. Its gradient is described by the same problem."""

    batch: int
    channels: int
    axes: tuple[Axis, ...]
    channels_last: bool
    dtype: DType

    @property
    def x_shape(self) -> tuple[int, ...]:
        return _shape(self, self.channels, [axis.size for axis in self.axes])

    @property
    def y_shape(self) -> tuple[int, ...]:
        return _shape(self, self.channels, [axis.out for axis in self.axes])


def _shape(problem: ConvProblem | PoolProblem, channels: int, space: Sequence[int]) -> tuple[int, ...]:
    return known(join_shape(problem.batch, channels, tuple(space), problem.channels_last))
