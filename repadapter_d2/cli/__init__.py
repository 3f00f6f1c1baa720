"""The command line: arguments in, messages and an exit status out."""

from .entry_point import main

__all__ = ["main"]
