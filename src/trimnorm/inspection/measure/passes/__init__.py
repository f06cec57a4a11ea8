"""All that reads a whole tensor: Numba on the CPU, plain torch on CUDA and for float64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trimnorm.inspection.measure.passes import cpu_bits, cpu_tails, definition
from trimnorm.inspection.measure.passes.definition import BatchTails, BitCounts


def measure_tensor(
    x: Tensor, thresholds: Sequence[float], eps: float, counts: BitCounts
) -> BatchTails:
    """Measure the tails of `x`, of shape (N, C, S), and add its bit patterns to `counts`."""
    eps = max(eps, 1e-200)  # a constant channel gets z = 0, not NaN
    if not x.is_cuda:
        x = x.cpu()  # other accelerators lack float64
    if x.is_cuda or x.dtype == torch.float64:
        definition.count_bits(x, counts)
        return definition.measure_tails(x, thresholds, eps)
    x = x.contiguous().float()
    cpu_bits.count_bits(x, counts)
    return cpu_tails.measure_tails(x, thresholds, eps)


def extremes(x: Tensor) -> tuple[float, int] | tuple[Tensor, Tensor]:
    """The largest |x|, and how many values are not finite. Never waits for an accelerator.

    The first is itself not finite when the second is not zero.
    """
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        x = x.permute(0, 2, 3, 1)  # contiguous, so it is read without a copy
    if not x.is_cpu:
        low, high = torch.aminmax(x)
        return torch.maximum(-low, high), torch.count_nonzero(x - x)
    if x.dtype == torch.float32:
        peak = cpu_bits.largest_size(x.contiguous())
    else:
        peak = max(abs(end.item()) for end in torch.aminmax(x))
    return peak, 0 if math.isfinite(peak) else int(torch.count_nonzero(x - x))
