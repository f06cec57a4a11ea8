"""All that reads a whole tensor: Numba on the CPU, Triton on CUDA, and else plain torch."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import astuple
from functools import cache

import numpy as np
import torch
from torch import Tensor

from trimnorm.inspection.measure.passes import cpu_bits, cpu_tails, definition
from trimnorm.inspection.measure.passes.definition import BatchTails, BitCounts
from trimnorm.inspection.measure.passes.inbox import Inbox
from trimnorm.kernels import dispatch


def measure_tensor(
    x: Tensor,
    thresholds: Sequence[float],
    eps: float,
    counts: BitCounts,
    take: Callable[[BatchTails], None],
    inbox: Inbox,
) -> tuple[float, int] | tuple[Tensor, Tensor]:
    """Hand `take` the tails of `x`, of shape (N, C, S), and add its bit patterns to `counts`.

    From a GPU, both happen when `inbox` delivers. Returns `find_peak(x)`, on the device.
    """
    eps = max(eps, 1e-200)  # a constant channel gets z = 0, not NaN
    x = (x if x.is_cuda else x.cpu()).contiguous()  # other accelerators lack float64
    if _suits_triton(x):
        _measure_on_triton(x, thresholds, eps, counts, take, inbox)
    elif x.is_cuda or x.dtype == torch.float64:
        definition.count_bits(x, counts)
        take(definition.measure_tails(x, thresholds, eps))
    else:
        x = x.float()
        cpu_bits.count_bits(x, counts)
        take(cpu_tails.measure_tails(x, thresholds, eps))
        return cpu_bits.find_peak(x)
    return definition.find_peak(x)


def _suits_triton(x: Tensor) -> bool:
    if not x.is_cuda or dispatch.choice.forced not in (None, "triton"):
        return False
    return dispatch.choose(x, None).name == "triton" and _triton_works(x.device)


def _measure_on_triton(
    x: Tensor,
    thresholds: Sequence[float],
    eps: float,
    counts: BitCounts,
    take: Callable[[BatchTails], None],
    inbox: Inbox,
) -> None:
    from trimnorm.inspection.measure.passes import gpu  # Triton may not be installed

    with torch.cuda.device(x.get_device()):
        inbox.post(counts.add, gpu.count_bits(x))
        inbox.post(lambda *tails: take(BatchTails(*tails)), gpu.measure_tails(x, thresholds, eps))


@cache
def _triton_works(device: torch.device) -> bool:
    """Whether its passes equal the definition on a small tensor."""
    random = torch.Generator().manual_seed(0)
    x = torch.randn((6, 3, 300), generator=random, dtype=torch.float32, device="cpu") ** 3
    settings, inbox, got, want = ((2.0, 4.0), 1e-5), Inbox(), BitCounts(), BitCounts()
    definition.count_bits(x, want)
    tails = [definition.measure_tails(x, *settings)]
    try:
        _measure_on_triton(x.to(device), *settings, got, tails.append, inbox)
        inbox.deliver()
        for pair in zip((*tails[1], *astuple(got)), (*tails[0], *astuple(want)), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-9)
    except Exception as error:  # a compiler may raise anything
        warnings.warn(
            f"the inspector's kernels fail their check on {device}, so it uses the slower plain "
            f"torch; report this with the output of `trimnorm doctor`: {str(error)[:300]}",
            stacklevel=2,
        )
        return False
    return True


def largest(x: Tensor) -> float | Tensor:
    """The largest |x|, which is finite only if all are. Never waits for an accelerator."""
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        x = x.permute(0, 2, 3, 1)  # contiguous, so it is read without a copy
    if not x.is_cpu:
        low, high = torch.aminmax(x)
        return torch.maximum(-low, high).to(torch.promote_types(x.dtype, torch.float32))
    if x.dtype == torch.float32:
        return cpu_bits.largest_size(x.contiguous())
    return max(abs(end.item()) for end in torch.aminmax(x))


def extremes(x: Tensor) -> tuple[float, int] | tuple[Tensor, Tensor]:
    """`largest`, and how many values are not finite."""
    peak = largest(x)
    if isinstance(peak, Tensor):
        return peak, torch.count_nonzero(x - x)
    return peak, 0 if math.isfinite(peak) else int(torch.count_nonzero(x - x))
