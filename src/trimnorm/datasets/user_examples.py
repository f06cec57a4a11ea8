"""Moved to examples.py."""

from trimnorm.datasets.examples import from_function

__all__ = ["from_function"]
