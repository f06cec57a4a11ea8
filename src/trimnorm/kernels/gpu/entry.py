"""The one way into the kernels: it gathers a launch's arguments into records.

They cannot arrive in those. Within a tuple, Triton rounds a float to float32, and compiles again
for another alignment, or when an integer becomes 1 or a multiple of 16, whatever it is told.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from trimnorm.kernels.contract import Settings, Tensors
from trimnorm.kernels.gpu.tiles import Share, share_of

# Bits of `Job.stages`. One compiled kernel serves every launch of a direction.
MEASURE = 1  # take the span's moments, or going back its sums
FILTER = 2  # take the span's kept moments
TOTAL = 4  # join the spans' results, to be sent to other ranks
PARAMETERS = 8  # write the gradients of γ and β
WRITE = 16  # write the output, or ∂L/∂x
FILTERED = 32  # FILTER is among the call's stages
ACTIVATED = 64  # apply `Options.activation`
RANGE = 128  # take the span's extremes, if the call writes codes

_INTEGERS = (
    "stages parts weight_stride bias_stride mean_stride var_stride count channels plane span"
)
_SMALL = (
    "weight bias stats grad_weight grad_bias running_mean running_var tally codebook sums steps"
)


class Job(NamedTuple):
    """A launch's numbers, as one program sees them. The floats are float64."""

    stages: tl.tensor
    parts: tl.tensor  # how many to read from `Tensors.sums`
    settings: Settings  # but for the activation, which is in `Options`
    momentum: tl.tensor
    steps: tl.tensor  # a pointer to num_batches_tracked, or None
    extremes: tl.tensor  # a pointer to scratch, for a call that writes codes; or None
    own: Share
    strides: tl.tuple  # of weight, bias, running mean and running variance


class Options(NamedTuple):
    """What a kernel is compiled for, beside its tile."""

    activation: str
    from_output: bool = False  # as in the activation's row
    floored: bool = False
    # Those of `contract.Coding`.
    bits: int = 0
    spare: int = 0
    kink: float = 0.0
    second_kink: float = 0.0
    favour: float = 0.0


@triton.jit
def has(job: Job, bits: tl.constexpr) -> tl.tensor:
    return (job.stages & bits) != 0


@triton.jit(
    do_not_specialize=_INTEGERS.split(),
    do_not_specialize_on_alignment=[*_SMALL.split(), "momentum_on_device", "extremes"],
    repr=lambda call: call.constants["KERNEL"].__name__,
)
def enter(
    stages: tl.int32,
    parts: tl.int32,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    added: tl.tensor,
    stats: tl.tensor,
    out: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    grad_residual: tl.tensor,
    grad: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    tally: tl.tensor,
    codes: tl.tensor,
    codebook: tl.tensor,
    sums: tl.tensor,
    steps: tl.tensor,
    momentum_on_device: tl.tensor,
    extremes: tl.tensor,
    momentum: tl.float64,
    threshold: tl.float64,
    eps: tl.float64,
    target_mean: tl.float64,
    target_std: tl.float64,
    variance_floor: tl.float64,
    weight_stride: tl.int64,
    bias_stride: tl.int64,
    mean_stride: tl.int64,
    var_stride: tl.int64,
    count: tl.int64,
    channels: tl.int64,
    plane: tl.int64,
    span: tl.int64,
    KERNEL: tl.constexpr,
    OPTIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if momentum_on_device is not None:
        momentum = tl.load(momentum_on_device).to(tl.float64)
    tensors = Tensors(
        x,
        weight,
        bias,
        added,
        stats,
        out,
        grad_weight,
        grad_bias,
        grad_residual,
        grad,
        running_mean,
        running_var,
        tally,
        codes,
        codebook,
        sums,
    )
    own = share_of(count, channels, plane, span, TILE)
    strides = weight_stride, bias_stride, mean_stride, var_stride
    settings = Settings(threshold, eps, target_mean, target_std, variance_floor)
    KERNEL(
        tensors,
        Job(stages, parts, settings, momentum, steps, extremes, own, strides),
        OPTIONS,
        TILE,
    )
