"""Where earlier releases' pickled models look for `Fusion`."""

from trimnorm.surgery.bookkeeping import Fusion

__all__ = ["Fusion"]
