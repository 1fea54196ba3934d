"""Handing arrays to the user, so that writing into one changes nothing else."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from stridewise.core.dtypes import native_order
from stridewise.core.node import Node, Value, detached


def owned(results: Iterable[Value], borrowed: Iterable[Value]) -> list[Value]:
    """`results` as writable, native, C-contiguous arrays that share no memory with `borrowed` or each other.

    Only those that are not so already are copied. Nodes are detached.
    """
    taken = {id(_owner(array)) for array in borrowed}
    kept = []
    for result in results:
        if isinstance(result, np.generic):
            result = np.array(result)
        elif isinstance(result, Node):
            result = detached(result)
        else:
            owner, flags = id(_owner(result)), result.flags
            is_plain = flags.c_contiguous and getattr(flags, "writeable", True) and result.dtype.isnative
            if owner in taken or not is_plain:
                result = result.astype(native_order(result.dtype), order="C")
            else:
                taken.add(owner)
        kept.append(result)
    return kept


def overlaps_another(array: Value, among: Iterable[Any]) -> bool:
    """Whether `array` shares memory with more of `among` than itself."""

    def overlaps(other: Any) -> bool:
        if isinstance(array, np.ndarray) and isinstance(other, np.ndarray):
            return np.shares_memory(array, other)
        if isinstance(array, Node) and isinstance(other, Node) and array.alias and other.alias:
            return array.alias.memory is other.alias.memory
        return _owner(array) is _owner(other)

    return sum(map(overlaps, among)) > 1


def _owner(array: Any) -> Any:
    """The object whose memory `array` views."""
    while (base := getattr(array, "base", None)) is not None:
        array = base
    return array
