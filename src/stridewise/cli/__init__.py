"""The `stridewise` command."""

from stridewise.cli.app import main

__all__ = ["main"]
