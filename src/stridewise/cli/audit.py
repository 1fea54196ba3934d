"""Judge a Python function against a dialect function.

The exit code is 1 if the audit finds a fault.

examples:
  stridewise audit my_kernels:max_pool --like torch.max_pool2d
  stridewise audit port.py:conv --like tensorflow.conv2d --vjp port.py:conv_grad
"""

import argparse
import dataclasses
import faulthandler
import functools
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stridewise.cli.options import positive
from stridewise.cli.terminal import print_json

FAULT_FOUND = 1
LONGEST_CALL = 2000


class Verdict(NamedTuple):
    facts: dict[str, Any]
    text: str


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("function", metavar="MODULE:FUNCTION", help="MODULE is a module's name, or a .py file")
    parser.add_argument("--like", required=True, metavar="NAME", help="the dialect function, as in torch.max_pool2d")
    parser.add_argument("--vjp", metavar="MODULE:FUNCTION", help="its gradient, called as vjp(dy, *args, **kwargs)")
    parser.add_argument("--seed", type=int, metavar="N", help="draw other calls")
    parser.add_argument("--calls", type=positive, metavar="N", help="how many calls to draw")
    parser.add_argument("--seconds", type=float, metavar="S", help="how long to search at most")
    parser.add_argument(
        "--dtype", action="append", dest="dtypes", choices=("float32", "float64"), help="draw only this type"
    )
    parser.add_argument(
        "--declines",
        action="append",
        default=[],
        metavar="[MODULE:]ERROR",
        help="an exception that marks a call as unsupported, as in NotImplementedError; repeatable",
    )


def execute(options: argparse.Namespace) -> int:
    """The audit runs in a child process, because a native kernel's fault may kill the interpreter."""
    import multiprocessing

    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    current_call = context.RawArray("c", LONGEST_CALL + 1)
    child = context.Process(target=_serve, args=(options, current_call, sender))
    child.start()
    sender.close()
    try:
        verdict = receiver.recv()
    except EOFError:
        child.join()
        verdict = _death(options, child.exitcode or 0, bytes(current_call.value).decode(errors="replace"))
    finally:
        receiver.close()
        child.kill()
        child.join()
    if isinstance(verdict, Exception):
        raise verdict
    if options.json:
        print_json(verdict.facts)
    else:
        print(verdict.text)
    return 0 if verdict.facts["ok"] else FAULT_FOUND


def _serve(options: argparse.Namespace, current_call: Any, sender: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    faulthandler.enable()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What the function prints must not mix with the report.
    sys.stdout = sys.stderr
    sys.path.insert(0, os.getcwd())
    try:
        sender.send(_audit(options, current_call))
    except (ValueError, TypeError) as error:
        sender.send(ValueError(str(error)))


def _audit(options: argparse.Namespace, current_call: Any) -> Verdict:
    from stridewise.testing import audit

    function = _announcing(options.function, current_call)
    vjp = None if options.vjp is None else _announcing(options.vjp, current_call)
    declines = tuple(_find(name if ":" in name else f"builtins:{name}") for name in options.declines)
    given = {name: getattr(options, name) for name in ("seed", "calls", "seconds", "dtypes")}
    limits = {name: value for name, value in given.items() if value is not None}
    report = audit(function, options.like, vjp, declines=declines, **limits)
    return Verdict(
        {"ok": report.ok, **dataclasses.asdict(report)}, str(report).replace("with seconds=.", "with --seconds.")
    )


def _announcing(reference: str, current_call: Any) -> Callable[..., Any]:
    """The function, noting each call while it lasts in memory that the parent shares."""
    function = _find(reference)
    if not callable(function):
        raise ValueError(f"{reference} is a {type(function).__name__}, not a function")

    @functools.wraps(function)
    def announced(*args: Any, **kwargs: Any) -> Any:
        texts = [*map(_brief, args), *(f"{name}={_brief(value)}" for name, value in kwargs.items())]
        current_call.value = f"{reference.rpartition(':')[2]}({', '.join(texts)})".encode()[:LONGEST_CALL]
        return function(*args, **kwargs)

    return announced


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"<{value.dtype} array of shape {value.shape}, strides {value.strides}>"
    return f"[{', '.join(map(_brief, value))}]" if isinstance(value, list) else repr(value)


def _find(reference: str) -> Any:
    source, _, path = reference.rpartition(":")
    if not source or not path:
        raise ValueError(f"{reference!r} must be written as MODULE:FUNCTION, as in my_kernels:max_pool")
    name = source
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise ValueError(f"there is no file {source}")
        sys.path.insert(0, str(Path(source).resolve().parent))
        name = Path(source).stem
    try:
        module = importlib.import_module(name)
    except (Exception, SystemExit) as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        where = f" ({last.filename}, line {last.lineno})" if last.name == "<module>" else ""
        raise ValueError(f"cannot import {source}: {type(error).__name__}: {error}{where}") from None
    if name != source and not os.path.samefile(getattr(module, "__file__", None) or os.devnull, source):
        raise ValueError(f"cannot import {source}: Python has a module named {name} already; rename the file")
    try:
        return functools.reduce(getattr, path.split("."), module)
    except AttributeError:
        raise ValueError(f"{source} has nothing named {path}") from None


def _death(options: argparse.Namespace, code: int, call: str) -> Verdict:
    how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    if not call:
        raise ValueError(f"the interpreter stopped ({how}) before {options.function} was first called")
    message = f"the function ended the interpreter ({how})"
    finding = {"kind": "crash", "message": message, "causes": [], "call": call}
    text = f"Audit against {options.like}: FAILED.\n\nFault: {message}\n\nLast call: {call}"
    return Verdict({"ok": False, "like": options.like, "finding": finding}, text)
