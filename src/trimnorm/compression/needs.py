"""What backward may need of a saved tensor, and how to keep just that much."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trimnorm.kernels.packing import Codes, Mask, Positions, Window

SMALLEST = 4096  # values; packing fewer takes time and saves next to nothing


class Packed(NamedTuple):
    unpack: Callable[[], Tensor]  # in any shape, with the values in their old order in memory
    nbytes: int


class Need(Protocol):
    def pack(self, x: Tensor, bits: int) -> Packed:
        """Pack `x`, which is dense. The result does not hold `x`, and unpacks to new memory."""


@dataclass(frozen=True)
class Exact:
    """Every bit."""

    reason: str

    def pack(self, x: Tensor, bits: int) -> Packed:
        return Packed(x.clone().clone, x.nbytes)


@dataclass(frozen=True)
class Values:
    """The values, to within a small share of the range of their neighbours in one channel."""

    channel_dim: int

    def pack(self, x: Tensor, bits: int) -> Packed:
        codes = Codes(x, bits, self.channel_dim)
        return Packed(codes.unpack, codes.nbytes)


@dataclass(frozen=True)
class Normalised(Values):
    """The values, each token's or sample's to within a share of its own size over `dims`.

    A layer or group norm divides it by its size. That would amplify the error of a small one whose
    codes shared their range with large ones.
    """

    dims: tuple[int, ...]

    def pack(self, x: Tensor, bits: int) -> Packed:
        sizes = x.abs().mean(self.dims, keepdim=True)
        sizes = sizes.where(sizes > 0, 1)
        shape, strides = x.shape, x.stride()
        unpack, nbytes = super().pack(torch.div(x, sizes, out=torch.empty_like(x)), bits)
        return Packed(
            lambda: unpack().as_strided(shape, strides).mul_(sizes), nbytes + sizes.nbytes
        )


@dataclass(frozen=True)
class Clamped:
    """The values between two bounds, beyond which an activation's slope is constant.

    A wild value would otherwise widen its neighbours' steps past the bend of the curve.
    """

    channel_dim: int
    low: float
    high: float

    def pack(self, x: Tensor, bits: int) -> Packed:
        """Overwrites `x`, since a copy would raise a transformer's peak. Its version stays."""
        return Values(self.channel_dim).pack(x.data.clamp_(self.low, self.high), bits)


@dataclass(frozen=True)
class Kinked:
    """The values, and exactly whether |x| < `at`, where an activation's slope jumps."""

    channel_dim: int
    at: float

    def pack(self, x: Tensor, bits: int) -> Packed:
        # Codes keep signs exact. Beyond the kink the slope is constant, so the value is of no use.
        depth = torch.abs(x, out=torch.empty_like(x)).neg_().add_(self.at).clamp_(min=-0.5)
        codes, signs = Codes(depth, bits, self.channel_dim), Mask(x)
        return Packed(
            lambda: codes.unpack().sub_(self.at).mul_(signs.unpack(off=1, on=-1)),
            codes.nbytes + signs.nbytes,
        )


@dataclass(frozen=True)
class Interval:
    """Only whether low < x < high. Backward gets `on` where that holds, and `off` elsewhere."""

    low: float
    high: float  # NaN for no bound
    off: float
    on: float

    def pack(self, x: Tensor, bits: int) -> Packed:
        mask = Mask(x, self.low, self.high)
        return Packed(partial(mask.unpack, self.off, self.on), mask.nbytes)


SIGNS = Interval(0.0, math.nan, 0.0, 1.0)


@dataclass(frozen=True)
class Indices:
    """Max pooling's indices, exactly."""

    window: Window

    def pack(self, x: Tensor, bits: int) -> Packed:
        positions = Positions(x, self.window)
        return Packed(positions.unpack, positions.nbytes)


@dataclass(frozen=True)
class Shape:
    """Only the shape and the strides."""

    def pack(self, x: Tensor, bits: int) -> Packed:
        return Packed(partial(torch.empty, x.numel(), dtype=x.dtype, device=x.device), 0)
