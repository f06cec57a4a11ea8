"""What a number format is, and the ones that have names."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from trimnorm.errors import UserError


@dataclass(frozen=True)
class Format:
    """A binary floating-point format with subnormals.

    With one exponent bit all values are evenly spaced, so a symmetric integer format is one too.

    Args:
        name: What reports call it.
        exponent_bits: The width of the exponent.
        mantissa_bits: The width of the mantissa, without its hidden bit.
        bias: What is subtracted from the stored exponent.
        specials: Which codes are not numbers. With "ieee", the top exponent holds inf and NaN.
            With "fn", only the top code is NaN; with "fnuz", only the code of negative zero. With
            "none" every code is a number, and "int" is the same with a single zero.
        signed: Whether there is a sign bit.

    Examples:
        >>> Format("mine", exponent_bits=4, mantissa_bits=2, bias=7).largest
        224.0
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["ieee", "fn", "fnuz", "none", "int"] = "ieee"
    signed: bool = True

    @property
    def bits(self) -> int:
        """The width of one value."""
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def is_integer(self) -> bool:
        """Whether the values are whole numbers."""
        return self.specials == "int"

    @property
    def min_exponent(self) -> int:
        """The exponent of the smallest normal number."""
        return 1 - self.bias

    @property
    def max_exponent(self) -> int:
        """The exponent of the largest number."""
        return 2**self.exponent_bits - 1 - self.bias - (self.specials == "ieee")

    @property
    def largest(self) -> float:
        """The largest finite value."""
        steps_below_two = 2 if self.specials == "fn" else 1
        return math.ldexp(2 - steps_below_two * 2.0**-self.mantissa_bits, self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        """The smallest positive value that has the full precision."""
        return math.ldexp(1, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value."""
        return math.ldexp(1, self.min_exponent - self.mantissa_bits)

    @property
    def finite_values(self) -> int:
        """How many different finite numbers the format holds; zero counts once."""
        reserved = {"ieee": 2**self.mantissa_bits, "fn": 1}.get(self.specials, 0)
        sizes = 2 ** (self.exponent_bits + self.mantissa_bits) - reserved
        return 2 * sizes - 1 if self.signed else sizes


FORMATS: Mapping[str, Format] = MappingProxyType(
    {
        known.name: known
        for known in (
            Format("float16", 5, 10, 15),
            Format("bfloat16", 8, 7, 127),
            Format("float8_e3m4", 3, 4, 3),
            Format("float8_e4m3", 4, 3, 7),
            Format("float8_e4m3fn", 4, 3, 7, "fn"),
            Format("float8_e4m3fnuz", 4, 3, 8, "fnuz"),
            Format("float8_e4m3b11fnuz", 4, 3, 11, "fnuz"),
            Format("float8_e5m2", 5, 2, 15),
            Format("float8_e5m2fnuz", 5, 2, 16, "fnuz"),
            Format("float6_e2m3fn", 2, 3, 1, "none"),
            Format("float6_e3m2fn", 3, 2, 3, "none"),
            Format("float4_e2m1fn", 2, 1, 1, "none"),
            Format("int8", 1, 6, -5, "int"),  # −127 to 127
            Format("int4", 1, 2, -1, "int"),  # −7 to 7
        )
    }
)
# What the inspector and `trimnorm formats` try, unless they are given others.
USUAL_FORMATS = (
    "float16",
    "bfloat16",
    "float8_e4m3fn",
    "float8_e5m2",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)
# Known by name, but no candidates for a model's values: one is made for scales, and has no sign.
_OTHERS = (
    Format("float8_e5m3fnu", 5, 3, 15, "fn", signed=False),
    Format("float32", 8, 23, 127),
    Format("float64", 11, 52, 1023),
)


def get_format(name: str | Format) -> Format:
    """Look up a number format by name.

    Args:
        name: A float's name as in ml_dtypes, such as "float8_e4m3fn"; "int8" or "int4"; or the
            exponent and mantissa widths of an IEEE-style format, such as "e5m4".

    Returns:
        The format, which knows its limits.

    Examples:
        >>> trimnorm.formats.get_format("float8_e4m3fn").largest
        448.0
    """
    if isinstance(name, Format):
        return name
    for known in (*FORMATS.values(), *_OTHERS):
        if name == known.name:
            return known
    if name == "float8_e8m0fnu":
        raise UserError(
            "float8_e8m0fnu holds block scales only, with no sign and no zero; "
            "to use it, round to an element format with block_size=32"
        )
    widths = re.fullmatch(r"e(\d{1,3})m(\d{1,3})", str(name))
    if widths is None:
        raise UserError(
            f"unknown format {name!r}; use one of {', '.join(FORMATS)}, "
            "or exponent and mantissa widths such as 'e5m4'"
        )
    exponent_bits, mantissa_bits = map(int, widths.groups())
    if not (2 <= exponent_bits <= 11 and mantissa_bits <= 52):
        raise UserError(
            f"format {name!r} is out of range; use 2 to 11 exponent bits and 0 to 52 mantissa bits"
        )
    return Format(name, exponent_bits, mantissa_bits, 2 ** (exponent_bits - 1) - 1)
