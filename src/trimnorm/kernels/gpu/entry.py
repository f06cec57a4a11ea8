"""The one way into the kernels that walk over x: it gathers a launch's numbers into a record.

They cannot arrive in one. Within a tuple, Triton rounds a float to float32, and compiles again
whenever an integer becomes 1 or a multiple of 16, whatever `do_not_specialize` says.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trimnorm.kernels.contract import Settings, Tensors
from trimnorm.kernels.gpu.tiles import SIZES, Share, share_of

_STRIDES = ("weight_stride", "bias_stride", "mean_stride", "var_stride")


class Job(NamedTuple):
    """A launch's numbers, as one program sees them. The floats are float64."""

    settings: Settings  # but for the activation, which is in `Options`
    momentum: tl.tensor
    parts: tl.tensor  # how many `Tensors.sums` holds
    own: Share
    strides: tl.tuple  # of weight, bias, running mean and running variance


class Options(NamedTuple):
    """What a kernel is compiled for, beside its tile. A launch sets only those that it reads."""

    activation: str | None = None
    from_output: bool = False  # as in the activation's row
    filtered: bool = False
    floored: bool = False


@triton.jit(do_not_specialize=SIZES + _STRIDES, repr=lambda call: call.constants["KERNEL"].__name__)
def enter(
    tensors: Tensors,
    threshold: tl.float64,
    eps: tl.float64,
    target_mean: tl.float64,
    target_std: tl.float64,
    variance_floor: tl.float64,
    momentum: tl.float64,
    momentum_on_device: tl.tensor,
    parts: tl.int32,
    weight_stride: tl.int64,
    bias_stride: tl.int64,
    mean_stride: tl.int64,
    var_stride: tl.int64,
    count: tl.tensor,
    channels: tl.tensor,
    plane: tl.tensor,
    span: tl.tensor,
    KERNEL: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if momentum_on_device is not None:
        momentum = tl.load(momentum_on_device).to(tl.float64)
    own = share_of(count, channels, plane, span, TILE)
    strides = weight_stride, bias_stride, mean_stride, var_stride
    settings = Settings(threshold, eps, target_mean, target_std, variance_floor)
    KERNEL(tensors, Job(settings, momentum, parts, own, strides), OPTIONS, TILE)
