"""The `bench-backends` command."""

from .app import main

__all__ = ["main"]
