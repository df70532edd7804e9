"""The `clickpen` command."""

from clickpen.cli.commands import main

__all__ = ["main"]
