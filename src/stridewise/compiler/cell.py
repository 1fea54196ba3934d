"""Where a graph keeps the array of a variable, a constant or a piece of state."""

import numpy as np

from stridewise.core.backend import Array


class Cell:
    """An array that is replaced and never edited, so that a run in progress keeps a consistent one.

    Whatever is derived from the array, such as packed weights, holds until `version` changes.
    """

    __slots__ = ("array", "version")

    # Replaced whenever any cell changes. While it is the same object, a run need not compare hundreds of versions.
    epoch = object()

    def __init__(self, array: Array) -> None:
        self.version = -1
        self.replace(array)

    def replace(self, array: Array) -> None:
        """Take `array`, to which nobody else may write."""
        if isinstance(array, (np.ndarray, np.generic)):
            array = np.asarray(array, order="C")
            if isinstance(array.base, np.ndarray):
                array.base.setflags(write=False)
            array.setflags(write=False)
        self.array = array
        self.version += 1
        Cell.epoch = object()
