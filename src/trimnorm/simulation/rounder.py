"""Learn the scales from calibration batches, then round operands with them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trimnorm._torch import under_func_or_forward_mode
from trimnorm.errors import UserError
from trimnorm.formats import Format, get_format, round_to
from trimnorm.simulation.intercept import Site
from trimnorm.simulation.scales import Sizes, best_shares, finite_sizes, round_scaled

MOST_GROWTH = 2


@dataclass(frozen=True)
class Scheme:
    activations: Format | None
    weights: Format | None
    scale: str
    block_size: int | None

    def is_scaled(self, format: Format | None) -> bool:
        """Formats of 16 bits, or with float32's range, are used as they are."""
        if format is None or self.block_size is not None:
            return False
        return format.bits < 16 and format.exponent_bits < 8


def checked_scheme(
    activations: str | Format | None,
    weights: str | Format | None,
    scale: str,
    block_size: int | None,
) -> Scheme:
    if scale not in ("best", "max"):
        raise UserError(f'scale must be "best" or "max", got {scale!r}')
    formats = [None if name is None else get_format(name) for name in (activations, weights)]
    for format in filter(None, formats):
        if not format.signed:
            raise UserError(f"{format.name} has no sign; choose a format with one")
        round_to(torch.zeros(0), format, block_size=block_size)  # refuses a wrong block size
    return Scheme(formats[0], formats[1], scale, block_size)


class Calibrator:
    """Looks at the operands and leaves them alone."""

    def __init__(self, scheme: Scheme, layers: Iterable[str]) -> None:
        self.scheme, self.active = scheme, set(layers)
        self.called: set[str] = set()
        self.caught: set[str] = set()
        self.sizes: dict[Site, Sizes] = defaultdict(Sizes)

    def enter(self, layer: str) -> None:
        self.called.add(layer)

    def input(self, site: Site, x: Tensor, channels: int) -> Tensor:
        if self.scheme.is_scaled(self.scheme.activations) and x.numel():
            self.sizes[site].add(_widened(x.detach()))
        return x

    def weight(self, site: Site, weight: Tensor) -> Tensor:
        self.caught.add(site.layer)
        return weight

    def rounder(self) -> "Rounder":
        format = self.scheme.activations
        clips = {
            site: sizes.best_clip(format) if format and self.scheme.scale == "best" else sizes.peak
            for site, sizes in self.sizes.items()
            if sizes.peak
        }
        return Rounder(self.scheme, self.active, clips, {x: self.sizes[x].peak for x in clips})


class Rounder:
    """Rounds afresh at each call, so it holds no copy of a weight, and follows one that trains."""

    def __init__(
        self, scheme: Scheme, active: set[str], clips: dict[Site, float], peaks: dict[Site, float]
    ) -> None:
        self.scheme, self.active, self.clips, self.peaks = scheme, active, clips, peaks
        self.trained_peaks: dict[Site, Tensor] = {}  # of the last input that got a gradient
        self.shares: dict[tuple[Site, torch.Size], Tensor] = {}
        self.used = False

    def enter(self, layer: str) -> None:
        pass

    def input(self, site: Site, x: Tensor, channels: int) -> Tensor:
        def clip(x: Tensor, format: Format) -> Tensor:
            return x.new_full((), self.clips[site]) if site in self.clips else finite_sizes(x).max()

        rounded = self._rounded(x, self.scheme.activations, channels, clip)
        trains = rounded.requires_grad and x.numel() and not under_func_or_forward_mode()
        if trains and site in self.clips:
            peak = finite_sizes(x.detach()).max()
            rounded.register_hook(lambda _: self.trained_peaks.update({site: peak}))
        return rounded

    def outgrown(self) -> list[str]:
        """The layers whose inputs training has taken far past those of calibration."""
        peaks = self.trained_peaks
        return sorted({x.layer for x in peaks if peaks[x].item() > MOST_GROWTH * self.peaks[x]})

    def weight(self, site: Site, weight: Tensor) -> Tensor:
        def clip(weight: Tensor, format: Format) -> Tensor:
            rows, key = weight.flatten(1), (site, weight.shape)
            clips = finite_sizes(rows).amax(1)
            if self.scheme.scale == "best":
                if key not in self.shares:
                    self.shares[key] = best_shares(rows, format)
                clips = clips * self.shares[key].to(clips)
            return clips.view(-1, *[1] * (weight.dim() - 1))

        self.used = True
        return self._rounded(weight, self.scheme.weights, 1, clip)

    def _rounded(
        self,
        x: Tensor,
        format: Format | None,
        channels: int,
        clip: Callable[[Tensor, Format], Tensor],
    ) -> Tensor:
        if format is None or not x.numel():
            return x

        def values(x: Tensor) -> Tensor:
            wide = _widened(x)
            if self.scheme.is_scaled(format):
                rounded = round_scaled(wide, format, clip(wide, format))
            else:
                rounded = round_to(wide, format, block_size=self.scheme.block_size, dim=channels)
            if format.specials == "none":  # it has no NaN, and would hide one
                rounded = torch.where(wide.isnan(), wide, rounded)
            if (rounded.dtype, rounded.stride()) == (x.dtype, x.stride()):
                return rounded
            # A convolution's output takes its layout from its operands, and models rely on it.
            return torch.empty_like(x).copy_(rounded)

        return _StraightThrough.apply(x, values)


class _StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, values: Callable[[Tensor], Tensor]) -> Tensor:
        return values(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()
