"""Ops as JSON: the registered name, and the fields of the dataclass."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from stridewise.core.dims import Dim, Factor, Size, as_size, factors_in, float_quotient, maximum, product, symbol, total
from stridewise.core.dtypes import parse_dtype
from stridewise.core.facts import Valid
from stridewise.core.messages import quoted
from stridewise.core.op import OPS, Op

# The factors that sizes refer to by number. Written out in place, they could double with each layer of a network.
Shared: TypeAlias = dict[Factor, int]

_MAX_EXPANSION = 2**14
_MAX_COUNT_BITS = 512  # Inside a size, floats are written in fixed point.


def encode_op(op: Op, shared: Shared | None = None) -> dict[str, Any]:
    if not op.is_saved:
        raise TypeError(f"the op {op.name!r} cannot be saved, for it holds Python code or only the optimiser makes it")
    return {"name": op.name, "attributes": _encode_fields(op, shared)}


def decode_op(entry: dict[str, Any], shared: Sequence[Size] = ()) -> Op:
    if entry["name"] not in OPS:
        raise ValueError(
            f"it uses the op {quoted(entry['name'])}, which is unknown; import the module that defines it, "
            "or upgrade stridewise if a newer version wrote the file"
        )
    if not (cls := OPS[entry["name"]]).is_saved:
        raise ValueError(f"it uses the op {cls.name!r}, which only the optimiser makes and no file may hold")
    return _decode_fields(cls, entry["attributes"], _records_in(cls), shared)


def encode(value: Any, shared: Shared | None) -> Any:
    """An attribute or a shape in JSON's types. Lists are tuples, and objects are all that JSON lacks."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if isinstance(value, Dim):
        return {"size": [[count, *(_encode_factor(f, shared) for f in factors)] for factors, count in value.terms]}
    if isinstance(value, Op):
        return {"op": encode_op(value, shared)}
    if _is_record(type(value)):
        return {"record": type(value).__name__, "fields": _encode_fields(value, shared)}
    if isinstance(value, tuple):
        return [encode(item, shared) for item in value]
    raise TypeError(f"an op's attribute of type {type(value).__name__} cannot be saved")


def decode(value: Any, records: dict[str, type], shared: Sequence[Size]) -> Any:
    """The inverse of `encode`. It constructs no class but those in `records`."""
    match value:
        case list():
            return tuple(decode(item, records, shared) for item in value)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"dtype": str(name)}:
            return parse_dtype("load", name)
        case {"size": list(terms)}:
            return total([_decode_term(count, factors, shared) for count, *factors in terms])
        case {"op": dict(entry)} if "Function" in records or any(issubclass(cls, Op) for cls in records.values()):
            return decode_op(entry, shared)
        case {"record": str(name), "fields": dict(fields)} if name in records:
            return _decode_fields(records[name], fields, records, shared)
        case dict():
            raise ValueError(f"{value} is not an attribute")
        case int() if not -(2**63) <= value < 2**64:
            raise ValueError(f"a number of {value.bit_length()} bits is too large for an attribute or a size")
    return value


def encode_shared(shared: Shared) -> list[Any]:
    return [{factor.kind: encode(factor.operands, shared)} for factor in shared]


def decode_shared(entries: list[Any]) -> list[Size]:
    shared: list[Size] = []
    for entry in entries:
        shared.append(_decode_factor(entry, shared))
    return shared


def _encode_factor(factor: Factor, shared: Shared | None) -> Any:
    if shared is None or not factor.is_abridged:
        return factor.text if factor.kind == "symbol" else {factor.kind: encode(factor.operands, shared)}
    for inner in factors_in(as_size(factor), shared):
        if inner.is_abridged:
            shared[inner] = len(shared)
    return shared[factor]


def _decode_term(count: Any, factors: list[Any], shared: Sequence[Size]) -> Size:
    sizes = [_size(count, shared), *(_decode_factor(factor, shared) for factor in factors)]
    if math.prod(len(size.terms) for size in sizes if isinstance(size, Dim)) > _MAX_EXPANSION:
        raise ValueError(f"one term of a size multiplies out to over {_MAX_EXPANSION} terms")
    return product(sizes)


def _decode_factor(factor: Any, shared: Sequence[Size]) -> Size:
    match factor:
        case int() if type(factor) is int and 0 <= factor < len(shared):
            return shared[factor]
        case str():
            return symbol(factor)
        case {"floordiv": [dividend, divisor]}:
            return _size(dividend, shared) // _size(divisor, shared)
        case {"float": [dividend, divisor, 8 | 11 | 24 | 53 as digits]}:
            return float_quotient(_size(dividend, shared), _size(divisor, shared), int(digits))
        case {"max": [_, *_] as operands}:
            return maximum(*(_size(operand, shared) for operand in operands))
    raise ValueError(f"{factor} is not part of a size")


def _size(encoded: Any, shared: Sequence[Size]) -> Size:
    if type(encoded) is int and encoded.bit_length() <= _MAX_COUNT_BITS:
        return encoded
    size = decode(encoded, {}, shared)
    if not isinstance(size, int | Dim):
        raise ValueError(f"{encoded} is not a size")
    return size


def _is_record(cls: Any) -> bool:
    return isinstance(cls, type) and (dataclasses.is_dataclass(cls) or hasattr(cls, "_fields"))


@functools.cache
def _field_types(cls: Any) -> dict[str, Any]:
    names = cls._fields if hasattr(cls, "_fields") else [field.name for field in dataclasses.fields(cls)]
    hints = typing.get_type_hints(cls, include_extras=True)
    return {name: hints.get(name, Any) for name in names}


def _records_in(cls: type) -> dict[str, type]:
    """The dataclasses and named tuples that the annotations of `cls` mention, at any depth."""
    found: dict[str, type] = {}
    pending = list(_field_types(cls).values())
    while pending:
        hint = pending.pop()
        pending += typing.get_args(hint)
        if _is_record(hint) and hint is not Dim and hint.__name__ not in found:
            found[hint.__name__] = hint
            pending += _field_types(hint).values()
    return found


def _encode_fields(record: Any, shared: Shared | None) -> dict[str, Any]:
    cls: type = type(record)
    return {name: encode(getattr(record, name), shared) for name in _field_types(cls)}


def _decode_fields(cls: type, encoded: dict[str, Any], records: dict[str, type], shared: Sequence[Size]) -> Any:
    fields = {name: decode(value, records, shared) for name, value in encoded.items()}
    for name, value in fields.items():
        if name not in _field_types(cls):
            raise ValueError(
                f"{cls.__name__} has no {quoted(name)}; upgrade stridewise if a newer version wrote the file"
            )
        if not _conforms(value, _field_types(cls)[name]):
            raise ValueError(f"{cls.__name__} cannot have {name}={quoted(value)}")
    record = cls(**fields)
    for name, hint in _field_types(cls).items():
        for note in getattr(hint, "__metadata__", ()):
            if isinstance(note, Valid) and not note.holds(value := getattr(record, name), record):
                raise ValueError(f"{cls.__name__} has {name}={quoted(value)}, but it must {note.must}")
    return record


def _conforms(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, part) for part in parts)
    if origin is Annotated:
        return _conforms(value, parts[0])
    if origin is Literal:
        return value in parts
    if origin is tuple:
        if not isinstance(value, tuple):
            return False
        parts = parts[:1] * len(value) if parts[-1:] == (...,) else parts
        return len(parts) == len(value) and all(map(_conforms, value, parts))
    if hint is int:
        return type(value) is int
    if hint is float:
        return isinstance(value, int | float)
    return hint is Any or not isinstance(origin or hint, type) or isinstance(value, origin or hint)
