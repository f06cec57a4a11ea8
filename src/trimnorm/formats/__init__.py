"""Number formats as data, and rounding to them."""

from trimnorm.formats.catalog import FORMATS, Format, get_format
from trimnorm.formats.rounding import round_to

__all__ = ["FORMATS", "Format", "get_format", "round_to"]
