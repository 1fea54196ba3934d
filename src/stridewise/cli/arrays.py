"""Reading feeds from NumPy's files, and writing results to them."""

import argparse
import io
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stridewise.builder.nodes import GraphNode
from stridewise.cli.models import placeholder
from stridewise.cli.options import suffix
from stridewise.cli.terminal import counted, tell
from stridewise.core.backend import Array
from stridewise.core.messages import listing
from stridewise.graph import Graph
from stridewise.storage.files import write_atomically

NUMPY_STARTS = (np.lib.format.MAGIC_PREFIX, b"PK")

# NumPy lets through what zipfile, zlib and its header's parser raise.
DAMAGE = (ValueError, EOFError, OSError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class Source(NamedTuple):
    """A feed on the command line: a file, and the placeholder that it was given for, if any."""

    path: str
    node: GraphNode | None


def add_feeds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "feeds",
        nargs="*",
        default=[],
        metavar="FEED",
        help="NAME=FILE.npy; a .npz file keyed by placeholder; or a .npy file for a lone placeholder",
    )


def parse_source(graph: Graph, text: str) -> Source:
    """Both a name and a path may hold '=', so the names and files that exist decide where to split."""
    if os.path.exists(text) or "=" not in text:
        return Source(text, None)
    names = [name for name in graph.placeholders if text.startswith(f"{name}=")] or [text.rpartition("=")[0]]
    name = max(names, key=lambda name: (os.path.exists(text[len(name) + 1 :]), len(name)))
    return Source(os.path.expanduser(text[len(name) + 1 :]), placeholder(graph, name))


def read_feeds(graph: Graph, sources: Sequence[Source], needed: Sequence[GraphNode]) -> dict[GraphNode, Array]:
    feeds: dict[GraphNode, Array] = {}
    origins: dict[GraphNode, str] = {}
    for source in sources:
        for node, array in _assigned(graph, source, needed):
            if node in feeds:
                raise ValueError(f"{node.name!r} is fed twice, from {origins[node]} and from {source.path}; keep one")
            feeds[node], origins[node] = array, source.path
    return feeds


def write_results(path: str, results: Mapping[str, Array]) -> None:
    """A .npy file of the only result, or a .npz file of all."""
    buffer = io.BytesIO()
    if suffix(path) == ".npy":
        np.save(buffer, *(_storable(*item) for item in results.items()))
    else:
        # np.savez takes names as keywords, so it cannot store one called "file".
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, array in results.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(name, array))
    write_atomically(path, buffer.getvalue())


def _storable(name: str, array: Array) -> Array:
    if array.dtype.name != "bfloat16":
        return array
    tell(f"note: NumPy's files have no bfloat16, so {name!r} is written as float32")
    return array.astype(np.float32)


def _assigned(graph: Graph, source: Source, needed: Sequence[GraphNode]) -> Iterator[tuple[GraphNode, Array]]:
    """The file's arrays, each with its placeholder."""
    path, node = source
    arrays, known = _read(path), graph.placeholders
    keys = [key for key in arrays if key in known and (node is None or node is known[key])]
    if keys:
        if node is None and len(keys) < len(arrays):
            tell(f"note: {path} also holds {listing([key for key in arrays if key not in keys])}, for no placeholder")
        yield from ((known[key], arrays[key]) for key in keys)
    elif len(arrays) == 1 and (node is not None or len(needed) == 1):
        yield needed[0] if node is None else node, next(iter(arrays.values()))
    elif len(arrays) == 1:
        raise ValueError(f"cannot tell which placeholder {path} is for; write NAME={path} for one of {listing(known)}")
    else:
        raise ValueError(
            f"{path} holds {counted(len(arrays), 'array')} ({listing(arrays)}), but none is named after "
            + (f"a placeholder ({listing(known)})" if node is None else repr(node.name))
        )


def _read(path: str) -> dict[str, Array]:
    """The arrays of a .npz file by key, or that of a .npy file under the file's stem."""
    data = Path(path).read_bytes()  # np.load seeks, which a pipe cannot do.
    if not data.startswith(NUMPY_STARTS):
        reason = "a pickle, and loading it could run code" if data.startswith(b"\x80") else "not a .npy or .npz file"
        raise ValueError(f"{path} is {reason if data else 'empty'}; write the array with numpy.save")
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        arrays = {Path(path).stem: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except DAMAGE as error:
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{path} holds pickled objects, and loading them could run code; save arrays of numbers, "
                "as in numpy.savez(path, **arrays)"
            ) from None
        raise ValueError(f"{path} is truncated or damaged ({error})") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ValueError(f"{path} is a zip file, but not one of arrays; write them with numpy.savez")
    return arrays
