"""How a layer's inputs and weights are rounded: as a runtime does it, or as the user spells out."""

from dataclasses import dataclass
from typing import Literal

import torch

from trimnorm.errors import UserError
from trimnorm.formats import FORMATS, Format, get_format, round_to

Scaling = Literal[
    "none",  # a plain cast
    "best",  # calibrated for an input, and for each row of a weight: the least squared error
    "max",  # the same, but the largest |value| maps to the format's largest
    "zero point",  # calibrated for an input: its least and largest value map to the end codes
    "full range",  # for each row or block, at each call: a real scale that also uses −128 or −8
    "mx",  # for each block: a power of two, rounded down, so the largest values may be clipped
    "mx up",  # the same, rounded up
    "nvfp4",  # for each block: a float8 scale, under a real one for the whole tensor
]


@dataclass(frozen=True)
class Rounding:
    """How one operand of a product is rounded."""

    format: Format
    scaling: Scaling
    block_size: int | None = None

    @property
    def is_calibrated(self) -> bool:
        return self.scaling in ("best", "max", "zero point")


@dataclass(frozen=True)
class Recipe:
    """The rounding of both operands. None leaves that one in full precision.

    Attributes:
        name: What `like=` calls it, or None if the user spelled it out.
        linear_multiples: If given, only linear layers are rounded, as by torchao's `quantize_`,
            and only those whose (out, in) sizes are multiples of these.
        sums_integers: Multiply the integer codes and scale the sums, as an int8 kernel does. Else
            the last bits would differ, flip some codes in the next layer, and so grow.
    """

    activations: Rounding | None
    weights: Rounding | None
    name: str | None = None
    linear_multiples: tuple[int, int] | None = None
    sums_integers: bool = False


_INT8, _INT4, _FLOAT4 = FORMATS["int8"], FORMATS["int4"], FORMATS["float4_e2m1fn"]
_INT8_ROWS = Rounding(_INT8, "full range")
_MXFP4, _NVFP4 = Rounding(_FLOAT4, "mx up", 32), Rounding(_FLOAT4, "nvfp4", 16)

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe(_INT8_ROWS, _INT8_ROWS, "torchao-int8", (1, 1), sums_integers=True),
        Recipe(None, Rounding(_INT4, "full range", 32), "torchao-int4", (1, 32)),
        Recipe(_NVFP4, _NVFP4, "nvfp4", (16, 16)),
        Recipe(_MXFP4, _MXFP4, "mxfp4", (1, 32)),
        Recipe(Rounding(_INT8, "zero point"), Rounding(_INT8, "max"), "onnxruntime-int8"),
    )
}


def choose_recipe(
    like: str | None = None,
    activations: str | Format | None = "int8",
    weights: str | Format | None = "int8",
    scale: str = "best",
    block_size: int | None = None,
) -> Recipe:
    """Check these arguments of `simulate`, and return the recipe that they describe."""
    if like is not None:
        if not isinstance(like, str) or like not in RECIPES:
            raise UserError(
                f"like must be one of {', '.join(map(repr, RECIPES))}, got {like!r}; "
                "for a plain format, pass activations= and weights="
            )
        if (activations, weights, scale, block_size) != ("int8", "int8", "best", None):
            raise UserError(
                f"like={like!r} sets the formats and the scales; "
                "leave out activations, weights, scale and block_size, or leave out like"
            )
        return RECIPES[like]
    if scale not in ("best", "max"):
        raise UserError(f'scale must be "best" or "max", got {scale!r}')

    def rounding(name: str | Format | None) -> Rounding | None:
        if name is None:
            return None
        if isinstance(name, str) and name in RECIPES:
            raise UserError(f"{name!r} is a recipe, not a format; pass like={name!r}")
        format = get_format(name)
        if not format.signed:
            raise UserError(f"{format.name} has no sign; choose a format with one")
        if block_size is not None:
            round_to(torch.zeros(0), format, block_size=block_size)  # refuses a wrong block size
            return Rounding(format, "mx", block_size)
        if format.bits >= 16 or format.exponent_bits >= 8:
            return Rounding(format, "none")
        return Rounding(format, "best" if scale == "best" else "max")

    return Recipe(rounding(activations), rounding(weights))
