"""The passes that read a whole tensor: in Numba on the CPU, Triton on CUDA, and else in torch."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import astuple
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from trimnorm.inspection.measure.passes import cpu_bits, cpu_tails, reference
from trimnorm.inspection.measure.passes.reference import BatchTails, BitCounts
from trimnorm.inspection.measure.transfer import HostQueue
from trimnorm.kernels import dispatch

__all__ = ["BatchTails", "BitCounts", "extremes", "largest", "measure_tensor"]

Array = TypeVar("Array", np.ndarray, Tensor)


def measure_tensor(
    x: Tensor,
    thresholds: Sequence[float],
    eps: float,
    bits: BitCounts,
    dead_bits: BitCounts,
    queue: HostQueue,
) -> list[object]:
    """Run every pass over one batch of one tensor, without waiting for Triton's kernels.

    Args:
        x: Of shape (N, C, S).
        thresholds: The |z| beyond which values are outliers. The first is the user's.
        eps: Added to each channel's variance. A channel that varies by no more is dead.
        bits: Gains the bit patterns of `x`.
        dead_bits: Gains those of its dead channels.
        queue: Brings those counts from a GPU.

    Returns:
        The value of largest size, its flat index, and then the fields of `BatchTails`. They may
        still be on the GPU.
    """
    eps = max(eps, 1e-200)  # a constant channel gets z = 0, not NaN
    x = (x if x.is_cuda else x.cpu()).contiguous()  # other accelerators lack float64
    if _suits_triton(x):
        from trimnorm.inspection.measure.passes import gpu  # Triton may not be installed

        with torch.cuda.device(x.get_device()):
            on_device = gpu.measure_tails(x, thresholds, eps)
            only_dead = x.where(_dead_channels(on_device[0], eps)[:, None], math.nan)
            queue.put(bits.add, gpu.count_bits(x))
            queue.put(dead_bits.add, gpu.count_bits(only_dead))
        return [*reference.find_peak(x), *on_device]

    in_torch = x.is_cuda or x.dtype == torch.float64
    x = x if in_torch else x.float()
    tails = (reference if in_torch else cpu_tails).measure_tails(x, thresholds, eps)
    bit_passes = reference if in_torch else cpu_bits
    bit_passes.count_bits(x, bits)
    if (dead := _dead_channels(tails.moments, eps)).any():
        bit_passes.count_bits(x[:, torch.from_numpy(dead)].contiguous(), dead_bits)
    return [*bit_passes.find_peak(x), *tails]


def _dead_channels(moments: Array, eps: float) -> Array:
    """Find the channels whose variance in this batch is at most eps.

    One value alone has no variance, so its square stands in.
    """
    count, mean, squares = moments[0], moments[1], moments[2]
    return squares + (count == 1) * mean * mean <= eps * count


def _suits_triton(x: Tensor) -> bool:
    if not x.is_cuda or dispatch.choice.forced not in (None, "triton"):
        return False
    return dispatch.choose(x, None).name == "triton" and _triton_works(x.device)


@cache
def _triton_works(device: torch.device) -> bool:
    """Check Triton's passes against the reference on a small tensor, and warn if they fail."""
    from trimnorm.inspection.measure.passes import gpu

    random = torch.Generator().manual_seed(0)
    x = torch.randn((6, 3, 300), generator=random, dtype=torch.float32, device="cpu") ** 3
    settings, bits = ((2.0, 4.0), 1e-5), BitCounts()
    reference.count_bits(x, bits)
    expected = *reference.measure_tails(x, *settings), *astuple(bits)
    try:
        x = x.to(device)
        with torch.cuda.device(x.get_device()):
            results = *gpu.measure_tails(x, *settings), *gpu.count_bits(x)
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got.cpu().numpy(), want, rtol=1e-9)
    except Exception as error:  # a compiler may raise anything
        warnings.warn(
            f"the inspector's kernels fail their check on {device}, so it uses the slower plain "
            f"torch; report this with the output of `trimnorm doctor`: {str(error)[:300]}",
            stacklevel=2,
        )
        return False
    return True


def largest(x: Tensor) -> float | Tensor:
    """Return the largest |x|, which is finite only if all values are.

    On an accelerator it is a tensor, so that nothing waits for it.
    """
    if x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        x = x.permute(0, 2, 3, 1)  # contiguous, so it is read without a copy
    if not x.is_cpu:
        low, high = torch.aminmax(x)
        return torch.maximum(-low, high).to(torch.promote_types(x.dtype, torch.float32))
    if x.dtype == torch.float32:
        return cpu_bits.largest_size(x.contiguous())
    return max(abs(end.item()) for end in torch.aminmax(x))


def extremes(x: Tensor) -> tuple[float, int] | tuple[Tensor, Tensor]:
    """Return `largest(x)`, and the number of infs and NaNs."""
    peak = largest(x)
    if isinstance(peak, Tensor):
        return peak, torch.count_nonzero(x - x)
    return peak, 0 if math.isfinite(peak) else int(torch.count_nonzero(x - x))
