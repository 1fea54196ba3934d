"""Paths, and files that are written whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from stridewise.core.messages import quoted

FilePath: TypeAlias = str | os.PathLike[str]

MAX_PATH_LENGTH = 4096  # Linux opens no longer path.


def checked_path(op: str, path: FilePath) -> str:
    """`path` as text. It must not be a file's contents, which the system's error would quote in full."""
    name = os.fspath(path)  # `open` would take an int for a descriptor, and close it.
    if not isinstance(name, str) or len(name) > MAX_PATH_LENGTH or "\0" in name:
        error = ValueError if isinstance(name, str) else TypeError
        raise error(f"{op}: takes the path of a file, as a str or a Path, and not its contents, but got {quoted(name)}")
    return name


def write_atomically(path: FilePath, data: bytes | Iterable[bytes | memoryview]) -> None:
    """Replace the file at `path`. Whatever goes wrong, the old file stays whole until the new one is."""
    with staged(path, data):
        pass


@contextlib.contextmanager
def staged(path: FilePath, data: bytes | Iterable[bytes | memoryview]) -> Iterator[None]:
    """Write a new file, which replaces that at `path` only if the block ends without an error."""
    target = writable_path(path)
    temporary = target.with_name(f".{target.name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        yield
        os.replace(temporary, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def writable_path(path: FilePath) -> Path:
    """Where a file saved as `path` goes, after following links."""
    target = Path(os.path.realpath(checked_path("save", path)))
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
