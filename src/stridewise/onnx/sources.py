"""Where a model comes from: a path, bytes, an open file or a `ModelProto`."""

import os
import re
from pathlib import Path
from typing import BinaryIO, TypeAlias, cast

import onnx
from google.protobuf.message import DecodeError

from stridewise.core.messages import quoted, shortened
from stridewise.storage.files import MAX_PATH_LENGTH, FilePath

Source: TypeAlias = FilePath | bytes | bytearray | memoryview | BinaryIO | onnx.ModelProto

_LFS_POINTER = b"version https://git-lfs"
_ORT_IDENTIFIER = b"ORTM"  # It follows a FlatBuffer's first offset.


def path_of(source: Source) -> str | None:
    """The path that `source` is, if it is one."""
    # Bytes may be either, but a model's tags are control characters.
    if isinstance(source, str | os.PathLike) or (isinstance(source, bytes) and re.fullmatch(rb"[^\0-\x1f]+", source)):
        return os.fsdecode(source)
    return None


def name_of(source: Source) -> str:
    """What a message calls it."""
    name = getattr(source, "name", None) if (path := path_of(source)) is None else path
    if not isinstance(name, str):
        return "the model"
    return shortened(name) if name.isprintable() else quoted(name)


def read(source: Source) -> tuple[onnx.ModelProto, Path | None]:
    """The model without its external data, and the file beside which that lies."""
    if isinstance(source, onnx.ModelProto):
        return source, None
    if (path := path_of(source)) is not None:
        if len(path) > MAX_PATH_LENGTH or "\0" in path:
            raise ValueError("it is not a path; pass a model's contents as bytes")
        with open(path, "rb") as file:
            return _decoded(file.read()), Path(path).absolute()
    if isinstance(source, bytes | bytearray | memoryview):
        return _decoded(bytes(source)), None
    if not hasattr(source, "read"):
        raise TypeError(f"load: takes a path, bytes, a binary file or a ModelProto, but got {quoted(source)}")
    if hasattr(source, "encoding"):
        raise ValueError("the file is open as text; open it with mode 'rb'")
    # A member of an archive has a name too, but no folder.
    name = getattr(source, "name", None) if hasattr(source, "raw") else None
    return _decoded(cast(BinaryIO, source).read()), Path(name).absolute() if isinstance(name, str) else None


def _decoded(data: bytes) -> onnx.ModelProto:
    if data.startswith(_LFS_POINTER):
        raise ValueError("it is a Git LFS pointer, not the model itself; fetch that with `git lfs pull`")
    if data[4:8] == _ORT_IDENTIFIER:
        raise ValueError("it is in ONNX Runtime's own .ort format, not ONNX; load the .onnx file that it was made from")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError:
        raise ValueError("it is damaged, truncated or not an ONNX file; copy or download it again") from None
