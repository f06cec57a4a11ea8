"""Compute a product from operands that are rounded as a recipe says."""

import torch
from torch import Tensor

from trimnorm._torch import under_func_or_forward_mode
from trimnorm.formats import FORMATS, round_to
from trimnorm.formats.rounding import map_blocks, straight_through
from trimnorm.simulation.products import Product, Site
from trimnorm.simulation.recipes import Recipe, Rounding
from trimnorm.simulation.scales import best_shares, finite_sizes, round_scaled

_MOST_GROWTH = 2  # of an input in training, before its range follows
_BLOCK_SCALES = FORMATS["float8_e4m3fn"]  # of NVFP4


class Rounder:
    """Rounds afresh at each call, so it holds no copy of a weight, and follows one that trains.

    Attributes:
        active: The layers to round. All others run as usual.
        ranges: For each calibrated input, the values that map to the format's two ends. Any other
            input of a calibrated recipe is scaled by its own range.
        calls: How many products it has rounded.
    """

    def __init__(
        self, recipe: Recipe, active: set[str], ranges: dict[Site, tuple[float, float]]
    ) -> None:
        self.recipe, self.active, self.ranges = recipe, active, dict(ranges)
        self.calls = 0
        self._shares: dict[tuple[Site, torch.Size], Tensor] = {}

    def __call__(self, product: Product) -> Tensor:
        if product.site.layer not in self.active or not product.x.numel():
            return product.run(product.x, product.weight)
        self.calls += 1
        if not self.recipe.sums_integers:
            return product.run(self.round_input(product), self.round_weight(product))

        # The steps and their order are those of torchao's Int8Tensor.
        x, weight, bias = product.x, product.weight, product.bias
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            x_codes, x_scales = _integer_codes(x, 127, torch.float32)
            weight_codes, weight_scales = _integer_codes(weight, 127, torch.float32)
            sums = x_codes.float() @ weight_codes.float().T
            exact = (sums * x_scales).to(x.dtype) * weight_scales.flatten()
            exact = (exact if bias is None else exact + bias).to(x.dtype)
        if not torch.is_grad_enabled():
            return exact
        plain = product.run(self.round_input(product), self.round_weight(product))
        return straight_through(lambda _: exact, plain.to(exact.dtype))

    def round_input(self, product: Product) -> Tensor:
        rounding, site, x = self.recipe.activations, product.site, product.x
        if rounding is None:
            return x

        def values(x: Tensor) -> Tensor:
            if not rounding.is_calibrated:
                return _round_dynamically(x, rounding, product.channel_dim)
            x = _at_least_float32(x)
            if site in self.ranges:
                low, high = (x.new_full((), end) for end in self.ranges[site])
            else:
                finite = x.nan_to_num(0.0, 0.0, 0.0)
                low, high = finite.min().clamp(max=0), finite.max().clamp(min=0)
            if rounding.scaling != "zero point":
                return round_scaled(x, rounding.format, high.maximum(-low))
            top = 2**rounding.format.bits - 1
            scale = ((high - low) / top).clamp(min=torch.finfo(x.dtype).tiny)
            zero = (-low / scale).round()
            return (x / scale).round_().clamp(-zero, top - zero).mul_(scale)

        rounded = straight_through(lambda x: _like(x, values(x), rounding), x)
        if rounded.requires_grad and site in self.ranges and not under_func_or_forward_mode():
            # Only once a gradient arrives, so that checkpointing's second pass matches its first.
            ends = x.detach().nan_to_num(0.0, 0.0, 0.0).aminmax()
            rounded.register_hook(lambda _: self._follow(site, *map(float, ends)))
        return rounded

    def round_weight(self, product: Product) -> Tensor:
        rounding, key = self.recipe.weights, (product.site, product.weight.shape)
        if rounding is None:
            return product.weight

        def values(weight: Tensor) -> Tensor:
            if rounding.is_calibrated:
                rows = _at_least_float32(weight).flatten(1)
                clips = finite_sizes(rows).amax(1)
                if rounding.scaling == "best":
                    if key not in self._shares:
                        self._shares[key] = best_shares(rows, rounding.format)
                    clips = clips * self._shares[key].to(clips)
                return round_scaled(rows, rounding.format, clips[:, None]).view(weight.shape)
            if weight.shape[1] >= (rounding.block_size or 0):
                return _round_dynamically(weight, rounding, 1)
            # With too few channels for a block, as in a depthwise convolution, a runtime's blocks
            # run on over the kernel's positions.
            unfolded = weight.movedim(1, -1)
            rounded = _round_dynamically(unfolded.flatten(1), rounding, 1)
            return rounded.reshape(unfolded.shape).movedim(-1, 1)

        return straight_through(lambda w: _like(w, values(w), rounding), product.weight)

    def _follow(self, site: Site, least: float, largest: float) -> None:
        """Widen a range that training has taken the inputs far beyond, as an observer would."""
        low, high = self.ranges[site]
        peak = max(-least, largest)
        if self.recipe.activations and self.recipe.activations.scaling != "zero point":
            least, largest = -peak, peak
        if max(high, largest) - min(low, least) > _MOST_GROWTH * (high - low):
            self.ranges[site] = min(low, least), max(high, largest)


def _round_dynamically(x: Tensor, rounding: Rounding, dim: int) -> Tensor:
    """Round with scales that come from `x` itself, in the arithmetic of the runtime's own code."""
    format, size = rounding.format, rounding.block_size or x.shape[dim]

    def full_range(blocks: Tensor) -> Tensor:
        # torchao keeps the scales of int8 in float32, and those of int4 in the weight's dtype.
        dtype = torch.float32 if format.bits == 8 else x.dtype
        codes, scales = _integer_codes(blocks, format.largest, dtype)
        return codes.mul_(scales)

    def mx_up(blocks: Tensor) -> Tensor:
        exponents = (blocks.abs().amax(-1, keepdim=True) / format.largest).log2().ceil()
        scales = exponents.clamp(-126, 127).exp2().masked_fill(exponents == torch.inf, torch.nan)
        return round_to(blocks / scales, format).mul_(scales)

    def nvfp4(blocks: Tensor) -> Tensor:
        peaks = blocks.abs().amax(-1, keepdim=True)
        whole = (peaks.max() / (_BLOCK_SCALES.largest * format.largest)).clamp(min=2.0**-100)
        scales = (peaks / format.largest / whole).clamp(min=_BLOCK_SCALES.smallest_normal)
        scales = round_to(scales, _BLOCK_SCALES, saturate=True)
        return round_to(blocks * (1 / whole / scales), format).mul_(whole * scales)

    match rounding.scaling:
        case "full range":
            return map_blocks(full_range, x, size, dim)
        case "mx up":
            return map_blocks(mx_up, _at_least_float32(x), size, dim)
        case "nvfp4":
            return map_blocks(nvfp4, _at_least_float32(x), size, dim)
    return round_to(_at_least_float32(x), format, block_size=rounding.block_size, dim=dim)


def _integer_codes(x: Tensor, largest: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return codes from −largest − 1 to largest, and a scale of `dtype` for each row."""
    least = torch.finfo(torch.float32).eps if largest == 127 else torch.finfo(x.dtype).tiny
    scales = (x.abs().amax(-1, keepdim=True) / (largest + 0.5)).clamp(min=least).to(dtype)
    return (x * (1 / scales)).round_().clamp_(-largest - 1, largest), scales


def _like(x: Tensor, rounded: Tensor, rounding: Rounding) -> Tensor:
    """Give the rounded values the dtype, the layout and the NaNs of `x`."""
    if rounding.format.specials == "none":  # it has no NaN, and would hide one
        rounded = torch.where(x.isnan(), torch.nan, rounded)
    if (rounded.dtype, rounded.stride()) == (x.dtype, x.stride()):
        return rounded
    # A convolution's output takes its layout from its operands, and models rely on it.
    return torch.empty_like(x).copy_(rounded)


def _at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()
