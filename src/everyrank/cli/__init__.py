"""The `everyrank` command."""

from everyrank.cli.parser import main

__all__ = ["main"]
