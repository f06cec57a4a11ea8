"""From a call's tensors to a launch, with as little work on the host as can be.

Triton's own dispatch costs more than all the rest, so it serves only a kernel's first launch.
"""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver

from trimnorm.kernels.activations import saves_output
from trimnorm.kernels.contract import (
    UNUSED,
    Codes,
    Coding,
    Inputs,
    Running,
    Saved,
    Settings,
    Tensors,
)
from trimnorm.kernels.gpu import entry
from trimnorm.kernels.gpu.backward import backward_kernel
from trimnorm.kernels.gpu.forward import forward_kernel, rebuild_kernel
from trimnorm.kernels.gpu.plan import ALL_REGISTERS, Plan
from trimnorm.kernels.gpu.tiles import INTERPRETED

_INTERPRETED = bool(INTERPRETED)
_ON_AMD = torch.version.hip is not None
_NO_RUNNING = None, None, 0.0, None
_NO_CODES = None, None, None


class Call(NamedTuple):
    """All that the launches of one direction share."""

    plan: Plan
    x: Tensor
    options: entry.Options
    arguments: tuple[object, ...]  # those of `entry.enter`, from x on
    key: Hashable = None  # to the compiled kernel, if Triton's own dispatch can be skipped
    stream: int = 0


_compiled: dict[Hashable, CompiledKernel] = {}


@cache
def _options(activation: str | None, floored: bool, coding: Coding | None) -> entry.Options:
    name = activation or "relu"  # most networks have both, and so compile one kernel for them
    return entry.Options(name, saves_output(name), floored, *(coding or ()))


def forward_call(
    plan: Plan,
    inputs: Inputs,
    settings: Settings,
    running: Running | None,
    tally: Tensor | None,
    y: Tensor | None,
    stats: Tensor,
    sums: Tensor,
    codes: Codes | None,
) -> Call:
    x = inputs.x
    mean, var, momentum, steps = running or _NO_RUNNING
    if steps is not None and steps.get_device() != x.get_device():
        steps.add_(1)
        steps = None
    on_device, number = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, float(momentum))
    data, codebook, coding = codes or _NO_CODES
    extremes = None if codebook is None else codebook.new_empty(plan.splits, 2, x.shape[1])
    tensors = Tensors(
        *inputs, stats, y, None, None, None, None, mean, var, tally, data, codebook, sums
    )
    options = _options(settings.activation, False, coding)
    return _call(
        forward_kernel, plan, tensors, settings, options, (steps, on_device, extremes), number
    )


def backward_call(
    plan: Plan,
    grad: Tensor,
    saved: Saved,
    settings: Settings,
    found: Sequence[Tensor | None],
    sums: Tensor,
) -> Call:
    """`found` is as `Gradients`, with None for those not to write."""
    data, codebook, coding = saved.codes or _NO_CODES
    tensors = Tensors._make((*saved[:5], *found, grad, None, None, None, data, codebook, sums))
    options = _options(settings.activation, settings.variance_floor > 0, coding)
    return _call(backward_kernel, plan, tensors, settings, options)


def rebuild_call(plan: Plan, codes: Codes, out: Tensor, activation: str | None) -> Call:
    tensors = Tensors(out, out=out, codes=codes.data, codebook=codes.codebook)
    return _call(rebuild_kernel, plan, tensors, UNUSED, _options(activation, False, codes.coding))


def _call(
    kernel: JITFunction,
    plan: Plan,
    tensors: Tensors,
    settings: Settings,
    options: entry.Options,
    others: tuple[Tensor | None, ...] = (None, None, None),
    momentum: float = 0.0,
) -> Call:
    """`others` are the pointers that `entry.enter` takes after `tensors`."""
    x, added, grad = tensors.x, tensors.added, tensors.grad
    strided = tensors.weight, tensors.bias, tensors.running_mean, tensors.running_var
    strides = [0 if each is None else each.stride()[0] for each in strided]
    pointers = tensors + others
    numbers = momentum, *settings[:-1], *strides, *plan.sizes
    arguments = *pointers, *numbers, kernel, options, plan.tile
    # Triton also compiles for whether the large tensors are aligned, as those made here are, and on
    # AMD for their size. It launches on the current device, wherever they lie.
    addresses = x.data_ptr() | (0 if added is None else added.data_ptr())
    addresses |= 0 if grad is None else grad.data_ptr()
    if _INTERPRETED or _ON_AMD or addresses % 16:
        return Call(plan, x, options, arguments)
    active = driver.active
    device = active.get_current_device()
    if x.is_cuda and x.get_device() != device:
        return Call(plan, x, options, arguments)
    dtypes = [each if each is None else each.dtype for each in pointers]
    key = device, options, plan.tile, plan.warps, *dtypes  # the last say which direction it is
    return Call(plan, x, options, arguments, key, active.get_current_stream(device))


def launch(call: Call, stages: int, parts: int, splits: int) -> None:
    """`splits` programs for each block of channels, which may read `parts` results."""
    plan, _, _, arguments, key, stream = call
    if (compiled := _compiled.get(key)) is None:
        compiled = _compile_and_launch(call, stages, parts, splits)
        if key is not None:
            _compiled[key] = compiled
        return
    handles = compiled.function, compiled.packed_metadata, None, None, None  # no profiler's hooks
    compiled.run(plan.blocks, splits, 1, stream, *handles, stages, parts, *arguments)


def _compile_and_launch(call: Call, stages: int, parts: int, splits: int) -> CompiledKernel:
    plan, x = call.plan, call.x
    # Left to fuse multiplies with adds, the compiler could round backward unlike forward.
    options = {"num_warps": plan.warps, "enable_fp_fusion": False}
    if not _ON_AMD:
        # 128 where that suffices, so two programs fit a processor. Unasked, ptxas spills for more.
        hungry = call.options.floored or call.options.bits or plan.tile.held or plan.tile.wide
        options["maxnreg"] = ALL_REGISTERS if hungry else 128
    # The interpreter computes in NumPy, which would warn of every inf and NaN.
    with np.errstate(all="ignore") if _INTERPRETED else torch.cuda.device(x.get_device()):
        grid = plan.blocks, splits
        return entry.enter.run(stages, parts, *call.arguments, grid=grid, warmup=False, **options)
