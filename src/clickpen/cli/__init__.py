"""The `clickpen` command."""

from clickpen.cli.app import main

__all__ = ["main"]
