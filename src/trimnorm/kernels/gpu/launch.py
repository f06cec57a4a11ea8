"""From a call's tensors to a launch, with as little work on the host as can be.

Triton's own dispatch costs more than all the rest, so it serves only a kernel's first launch.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime import driver

from trimnorm.kernels.activations import saves_output
from trimnorm.kernels.contract import Inputs, Running, Saved, Settings
from trimnorm.kernels.gpu import entry
from trimnorm.kernels.gpu.backward import backward_kernel
from trimnorm.kernels.gpu.forward import forward_kernel
from trimnorm.kernels.gpu.plan import ALL_REGISTERS, Plan
from trimnorm.kernels.gpu.tiles import INTERPRETED

_INTERPRETED = bool(INTERPRETED)
_ON_AMD = torch.version.hip is not None
_NO_RUNNING = None, None, 0.0, None

# All that the launches of one direction share: the plan, `entry.enter`'s arguments from x on, and
# if Triton's own dispatch can be skipped, the key to the compiled kernel and the stream.
Call = tuple[Plan, tuple[Any, ...], tuple[Any, ...] | None, int]
_compiled: dict[Any, Any] = {}


@cache
def _options(activation: str | None, floored: bool) -> entry.Options:
    name = activation or "relu"  # most networks have both, and so compile one kernel for them
    return entry.Options(name, saves_output(name), floored)


def forward_call(
    plan: Plan,
    inputs: Inputs,
    settings: Settings,
    running: Running | None,
    tally: Tensor | None,
    y: Tensor | None,
    stats: Tensor,
    sums: Tensor,
) -> Call:
    x, weight, bias, residual = inputs
    mean, var, momentum, steps = running or _NO_RUNNING
    if steps is not None and steps.get_device() != x.get_device():
        steps.add_(1)
        steps = None
    momenta = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, float(momentum))
    tensors = x, weight, bias, residual, stats, y, None, None, None, None, mean, var, tally, sums
    options = _options(settings.activation, False)
    return _call(forward_kernel, plan, (*tensors, steps, momenta[0]), momenta[1], settings, options)


def backward_call(
    plan: Plan,
    grad: Tensor,
    saved: Saved,
    settings: Settings,
    found: Sequence[Tensor | None],
    sums: Tensor,
) -> Call:
    """`found` is as `Gradients`, with None for those not to write."""
    tensors = *saved[:5], *found, grad, None, None, None, sums, None, None
    options = _options(settings.activation, settings.variance_floor > 0)
    return _call(backward_kernel, plan, tensors, 0.0, settings, options)


def _call(
    kernel: Any,
    plan: Plan,
    tensors: tuple[Any, ...],
    momentum: float,
    settings: Settings,
    options: entry.Options,
) -> Call:
    """`tensors` are in `entry.enter`'s order."""
    x, weight, bias, added, _, _, _, _, _, grad, mean, var, _, _, _, _ = tensors
    strides = [0 if each is None else each.stride()[0] for each in (weight, bias, mean, var)]
    arguments = (
        *tensors,
        momentum,
        *settings[:-1],
        *strides,
        *plan.sizes,
        kernel,
        options,
        plan.tile,
    )
    # Triton also compiles for whether the large tensors are aligned, as those made here are, and on
    # AMD for their size. It launches on the current device, wherever they lie.
    addresses = x.data_ptr() | (0 if added is None else added.data_ptr())
    addresses |= 0 if grad is None else grad.data_ptr()
    if _INTERPRETED or _ON_AMD or addresses % 16:
        return plan, arguments, None, 0
    active = driver.active
    device = active.get_current_device()
    if x.is_cuda and x.get_device() != device:
        return plan, arguments, None, 0
    dtypes = [each if each is None else each.dtype for each in tensors]
    key = device, options, plan.tile, plan.warps, *dtypes  # the last say which direction it is
    return plan, arguments, key, active.get_current_stream(device)


def launch(call: Call, stages: int, parts: int, splits: int) -> None:
    """`splits` programs for each block of channels, which may read `parts` results."""
    plan, arguments, key, stream = call
    if (compiled := _compiled.get(key)) is None:
        compiled = _compile_and_launch(plan, (plan.blocks, splits), (stages, parts, *arguments))
        if key is not None:
            _compiled[key] = compiled
        return
    handles = compiled.function, compiled.packed_metadata, None, None, None  # no profiler's hooks
    compiled.run(plan.blocks, splits, 1, stream, *handles, stages, parts, *arguments)


def _compile_and_launch(plan: Plan, grid: tuple[int, int], arguments: tuple[Any, ...]) -> Any:
    x, floored = arguments[2], arguments[-2].floored
    # Left to fuse multiplies with adds, the compiler could round backward unlike forward.
    options = {"num_warps": plan.warps, "enable_fp_fusion": False}
    if not _ON_AMD:
        # 128 where that suffices, so two programs fit a processor. Unasked, ptxas spills for more.
        options["maxnreg"] = ALL_REGISTERS if floored or plan.tile.held or plan.tile.wide else 128
    # The interpreter computes in NumPy, which would warn of every inf and NaN.
    with np.errstate(all="ignore") if _INTERPRETED else torch.cuda.device(x.get_device()):
        return entry.enter.run(*arguments, grid=grid, warmup=False, **options)
