"""Asking how a function written in C was called, which it does not tell the methods that it invokes."""

import dis
from types import FrameType


def is_calling_with(frame: FrameType | None, keyword: str) -> bool:
    """Whether the call that `frame` is making spells out an argument named `keyword`."""
    if frame is None:
        return False
    # The last instruction before a call loads the names of its keywords, if it has any.
    names = None
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti:
            break
        if instruction.opname not in ("PRECALL", "EXTENDED_ARG"):
            names = frame.f_code.co_consts[instruction.arg or 0] if instruction.opcode in dis.hasconst else None
    return isinstance(names, tuple) and keyword in names
