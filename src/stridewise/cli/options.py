"""Arguments that several commands share."""

import argparse
import os
import re
from collections.abc import Iterable
from pathlib import Path

from stridewise.storage.files import writable_path


def entries(text: str) -> list[str]:
    """The entries of a list as people write it: 3,224 or 3x224 or "(3, 224)"."""
    return re.split(r"\s*,\s*|(?<=[\d?])\s*x\s*(?=[-\d?])|\s+", text.strip("()[], "))


def integers(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, entries(text)))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of whole numbers, such as 3 or 3,5") from None


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="use at most N threads")
    parser.add_argument("--exact", action="store_true", help="sum convolutions directly")


def check_target(path: str, inputs: Iterable[str] = (), suffixes: Iterable[str] = ()) -> None:
    """Refuse, before any work is done, to write where we cannot or over one of the command's own inputs."""
    target = writable_path(path)
    for source in inputs:
        if target.exists() and os.path.samefile(target, source):
            raise ValueError(f"writing {path} would overwrite the input {source}; choose another name")
    if suffixes and suffix(path) not in suffixes:
        raise ValueError(f"cannot tell what to write to {path}: its name must end in {' or '.join(suffixes)}")


def suffix(path: str) -> str:
    return Path(path).suffix.lower()
