"""Safetensors files, written whole or not at all, and read with a plain reason for each refusal."""

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import TypeAlias

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import parse_dtype
from stridewise.graph.conversion import to_host

FilePath: TypeAlias = str | os.PathLike[str]

MAX_HEADER_BYTES = 100_000_000  # Safetensors reads no longer header.


def write_atomically(path: FilePath, data: bytes) -> None:
    """Replace the file at `path`. Whatever goes wrong, the old file stays whole until the new one is."""
    target = writable_path(path)
    temporary = target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def writable_path(path: FilePath) -> Path:
    """Where a file saved as `path` goes, after following links."""
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {os.fspath(path)}: there is no folder {target.parent}; create it first")
    is_folder = target.is_dir() or not os.path.basename(path)
    if is_folder or (target.exists() and not target.is_file()):
        error = IsADirectoryError if is_folder else OSError
        raise error(f"cannot save {os.fspath(path)}: it is a folder or a device; give the name of a file")
    # Renaming over a file needs no permission on it, but its owner made it read-only to keep it.
    for place in (target.parent, target):
        if place.exists() and not os.access(place, os.W_OK):
            raise PermissionError(f"cannot save {os.fspath(path)}: {place} is read-only")
    return target


def write_tensors(path: FilePath, tensors: dict[str, Array], metadata: dict[str, str]) -> None:
    import safetensors.numpy

    # The library reads an array's memory in order, whatever its strides.
    arrays = {key: np.asarray(to_host(array), order="C") for key, array in tensors.items()}
    try:
        data = safetensors.numpy.save(arrays, metadata)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"cannot save {os.fspath(path)}: {error}; a graph's structure may take {MAX_HEADER_BYTES:,} bytes"
        ) from None
    write_atomically(path, data)


def read_tensors(path: FilePath) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays and the metadata of a safetensors file."""
    import safetensors

    _check_extent(os.fspath(path))  # `open` would take an int for a descriptor, and close it.
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            keys = file.keys()
            if any(file.get_slice(key).get_dtype() == "BF16" for key in keys):
                parse_dtype("load", "bfloat16")  # Importing ml_dtypes teaches NumPy the name.
            return {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise ValueError(f"{os.fspath(path)} is inconsistent: its tensors cannot be read ({error})") from None


def _check_extent(path: FilePath) -> None:
    """Tell a foreign file from a truncated one, which the library reports alike."""
    with open(path, "rb") as file:
        size, start = os.fstat(file.fileno()).st_size, file.read(8)
        header_bytes = int.from_bytes(start, "little")
        if header_bytes > MAX_HEADER_BYTES or file.peek(1)[:1] not in (b"{", b""):
            raise ValueError(
                f"{os.fspath(path)} is not a stridewise graph: it is a foreign file, not in safetensors format; "
                "load reads what Graph.save writes, and stridewise.onnx.load reads ONNX"
            )
        needed = 8 + max(header_bytes, 1)
        if size >= needed:
            try:
                entries = json.loads(file.read(header_bytes))
                needed += max(
                    (entry["data_offsets"][1] for key, entry in entries.items() if key != "__metadata__"), default=0
                )
            except (ValueError, LookupError, TypeError, RecursionError):
                raise ValueError(f"{os.fspath(path)} is inconsistent: its header is damaged") from None
    if size < needed:
        raise ValueError(
            f"{os.fspath(path)} is truncated: it has {size:,} bytes, but needs at least {needed:,}; "
            "copy or download it again"
        )
