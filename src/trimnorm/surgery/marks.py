"""Where earlier releases' pickled models look for `Fusion`."""

from trimnorm.surgery.bookkeeping import Fusion  # noqa: F401
