"""Safetensors files with checksums, streamed between the disk and the arrays' own memory.

The safetensors package needs room for further copies of the arrays, and aborts the process if there is none.
"""

import itertools
import json
import math
import os
import zlib
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import is_complex, native_order, parse_dtype
from stridewise.core.messages import quoted
from stridewise.core.values import as_pairs, from_pairs, to_host
from stridewise.storage.files import FilePath, checked_path, write_atomically

MAX_HEADER_BYTES = 100_000_000  # The format allows no longer header.

# Safetensors' name for each of NumPy's.
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPE_NAMES = {code: name for name, code in _CODES.items()}

_TENSOR_CHECKSUMS, _METADATA_CHECKSUMS = "tensor_checksums", "metadata_checksums"

# Safetensors has no complex128. The tensors listed under this key hold both parts along a last axis.
_COMPLEX = "complex_tensors"


class _Entry(NamedTuple):
    """Where the header says that a tensor's bytes are, counted from its own end."""

    start: int
    end: int
    key: str
    code: str
    shape: list[int]


def write_tensors(path: FilePath, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    if complex_keys := [key for key, array in tensors.items() if is_complex(array.dtype)]:
        metadata = {**metadata, _COMPLEX: compact_json(complex_keys)}
        tensors = tensors | {key: as_pairs(tensors[key]) for key in complex_keys}
    metadata = {**metadata, _TENSOR_CHECKSUMS: compact_json({key: _of_tensor(x) for key, x in tensors.items()})}
    metadata[_METADATA_CHECKSUMS] = compact_json({key: _of_text(text) for key, text in metadata.items()})
    # With the widest first, every tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    offsets = itertools.pairwise(itertools.accumulate((array.nbytes for _, array in ordered), initial=0))
    entries = {
        key: {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": extent}
        for (key, array), extent in zip(ordered, offsets, strict=True)
    }
    header = compact_json({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise ValueError(
            f"cannot save {os.fspath(path)}: its header has {len(header):,} bytes, "
            f"but a graph's structure may take {MAX_HEADER_BYTES:,}"
        )
    contents = (_stored_bytes(array) for _, array in ordered)
    write_atomically(path, itertools.chain([len(header).to_bytes(8, "little"), header], contents))


def read_tensors(path: FilePath) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata of a safetensors file, whose checksums are not yet verified."""
    name = checked_path("load", path)
    with open(name, "rb") as file:
        entries, metadata = _read_header(name, file)
        tensors = {entry.key: _read_tensor(name, file, entry) for entry in entries}
    try:
        for key in json.loads(metadata.get(_COMPLEX, "[]")):
            if tensors[key].dtype.char not in "fd" or tensors[key].shape[-1] != 2:
                raise ValueError(key)
            tensors[key] = from_pairs(tensors[key])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"{name} is inconsistent: its list of complex tensors is damaged") from None
    return tensors, metadata


def verify_checksums(path: FilePath, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    """Refuse a file that differs from what was written. One without checksums passes."""

    def damaged(part: str) -> ValueError:
        return ValueError(
            f"{os.fspath(path)} is damaged: {part} does not match its checksum; copy it again, or use an earlier file"
        )

    if _TENSOR_CHECKSUMS not in metadata and _METADATA_CHECKSUMS not in metadata:
        return
    try:
        of_texts, of_tensors = (dict(json.loads(metadata[key])) for key in (_METADATA_CHECKSUMS, _TENSOR_CHECKSUMS))
    except (ValueError, LookupError, TypeError, RecursionError):
        raise damaged("its header") from None
    for key, checksum in of_texts.items():
        if key not in metadata or _of_text(metadata[key]) != checksum:
            raise damaged(f"the metadata {quoted(key)}")
    for key, checksum in of_tensors.items():
        if key not in tensors or _of_tensor(tensors[key]) != checksum:
            raise damaged(f"the tensor {quoted(key)}")


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _of_text(text: str) -> int:
    return zlib.crc32(text.encode(errors="surrogatepass"))


def _of_tensor(array: Array) -> int:
    array = as_pairs(array) if is_complex(array.dtype) else array
    return zlib.crc32(_stored_bytes(array), _of_text(_CODES[array.dtype.name] + compact_json(array.shape)))


def _stored_bytes(array: Array) -> memoryview:
    """The elements, row-major and little-endian. A host array that is so already is not copied."""
    flat = np.ascontiguousarray(to_host(array), native_order(array.dtype)).reshape(-1)
    return flat.view(f"u{flat.itemsize}").astype(f"<u{flat.itemsize}", copy=False).view(np.uint8).data


def _read_header(path: str, file: BufferedReader) -> tuple[list[_Entry], dict[str, str]]:
    """The tensors' entries in the order of their bytes, and the metadata."""
    size, header_bytes = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if header_bytes > MAX_HEADER_BYTES or file.peek(1)[:1] not in (b"{", b""):
        raise ValueError(
            f"{path} is not a stridewise graph: it is a foreign file, not in safetensors format; "
            "load reads what Graph.save writes, and stridewise.onnx.load reads ONNX"
        )
    _check_holds(path, size, 8 + max(header_bytes, 1))
    try:
        entries, metadata = _parsed(file.read(header_bytes).decode())
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path} is inconsistent: its header is damaged") from None
    needed = 8 + header_bytes + (entries[-1].end if entries else 0)
    _check_holds(path, size, needed)
    if size > needed:
        raise ValueError(f"{path} is inconsistent: it has {size:,} bytes, but its header declares {needed:,}")
    return entries, metadata


def _parsed(text: str) -> tuple[list[_Entry], dict[str, str]]:
    header, entries = json.loads(text), []
    metadata = header.pop("__metadata__", None) or {}
    for key, entry in header.items():
        start, end = entry["data_offsets"]
        entries.append(_Entry(start, end, key, str(entry["dtype"]), list(entry["shape"])))
    entries.sort()
    numbers = [number for entry in entries for number in (entry.start, entry.end, *entry.shape)]
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError("a size or an offset is no count")
    if [entry.start for entry in entries] != [0, *(entry.end for entry in entries)][:-1]:
        raise ValueError("the tensors overlap, or leave a gap")
    if not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("the metadata is not all text")
    return entries, metadata


def _read_tensor(path: str, file: BufferedReader, entry: _Entry) -> Array:
    refusal = f"{path} is inconsistent: the tensor {quoted(entry.key)}"
    if entry.code not in _DTYPE_NAMES:
        raise ValueError(f"{refusal} has the dtype {quoted(entry.code)}, which no graph holds")
    dtype = parse_dtype("load", _DTYPE_NAMES[entry.code])
    try:
        if math.prod(entry.shape) * dtype.itemsize != entry.end - entry.start:
            raise ValueError(f"it has {entry.end - entry.start:,} bytes")
        bits = np.empty(entry.shape, f"<u{dtype.itemsize}")
    except ValueError as error:
        raise ValueError(f"{refusal} cannot have the shape {quoted(entry.shape)}: {error}") from None
    if file.readinto(bits.reshape(-1).view(np.uint8).data) != bits.nbytes:
        raise ValueError(f"{path} is truncated: it shrank while it was being read")
    return bits.astype(f"u{dtype.itemsize}", copy=False).view(dtype)


def _check_holds(path: str, size: int, needed: int) -> None:
    if size < needed:
        raise ValueError(
            f"{path} is truncated: it has {size:,} bytes, but needs at least {needed:,}; copy or download it again"
        )
