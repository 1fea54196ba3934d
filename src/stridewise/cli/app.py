"""Choosing a command, and turning what goes wrong into one line and an exit code."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import stridewise
from stridewise.cli import audit, convert, explain, info, profile, quantize, run, summary
from stridewise.cli.terminal import tell

# Each module has `configure(parser)` and `execute(options) -> exit code`. Its docstring is its help.
COMMANDS = (info, explain, audit, summary, run, profile, convert, quantize)

MISTAKE = 2
INTERRUPTED = 130  # A shell reports a signal as 128 plus its number.
PIPE_CLOSED = 141

# What the library raises for bad input. Anything else is a bug of ours, and keeps its traceback.
USER_ERRORS = (ValueError, TypeError, IndexError, ArithmeticError, OSError, ImportError, MemoryError)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        tell(f"error: {message}; see '{self.prog} --help'")
        raise SystemExit(MISTAKE)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, by default the process's, and return its exit code."""
    if sys.stdout is None:  # The shell closed it, as with >&-.
        tell("error: standard output is closed; to discard the output, send it to /dev/null")
        return MISTAKE
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            code = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except USER_ERRORS as error:
        if os.environ.get("STRIDEWISE_TRACEBACK"):
            raise
        tell(f"error: {_reason(error)}")
        return MISTAKE
    return code


def _dispatch(argv: Sequence[str]) -> int:
    top, commands = _parsers()
    try:
        # Going straight to a command's parser lets its options stand between its files.
        command = commands.get(argv[0]) if argv else None
        options = command.parse_intermixed_args(argv[1:]) if command else top.parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    if "execute" not in options:
        top.print_help(sys.stderr)
        return MISTAKE
    return options.execute(options)


def _parsers() -> tuple[Parser, dict[str, Parser]]:
    top = Parser(
        prog="stridewise",
        description="Explain sliding windows, audit kernels, and look at, run, convert and quantise models.",
        epilog="Exit codes: 0 for success, 1 for a failed audit, 2 for a mistake in the arguments or a file.",
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=f"stridewise {stridewise.__version__}")
    commands = top.add_subparsers(title="commands", metavar="COMMAND")
    for module in COMMANDS:
        purpose = module.__doc__ or ""
        parser = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=purpose.partition("\n")[0],
            description=purpose,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.configure(parser)
        parser.add_argument("--json", action="store_true", help="print JSON, for a program to read")
        parser.set_defaults(execute=module.execute)
    return top, commands.choices


def _reason(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).splitlines()) or type(error).__name__


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    tell(f"warning: {message}")
