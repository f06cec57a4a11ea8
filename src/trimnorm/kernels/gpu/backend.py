"""The launches: which kernels serve a call, and with what."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimnorm.kernels import layout
from trimnorm.kernels.base import Backend
from trimnorm.kernels.contract import STAT_ROWS, Gradients, Running, Saved, Settings
from trimnorm.kernels.gpu.backward import backward_kernel, sums_kernel
from trimnorm.kernels.gpu.forward import apply_kernel, forward_kernel
from trimnorm.kernels.gpu.moments import filter_kernel, join_kernel, moments_kernel
from trimnorm.kernels.gpu.plan import ALL_REGISTERS, Limits, Plan, ceil_div, plan_for, power_of_two
from trimnorm.kernels.gpu.tiles import INTERPRETED

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_INTERPRETED = bool(INTERPRETED)
_NO_PARTS = (None, 0)


class Triton(Backend):
    name = "triton"

    def __init__(self, limits: Limits | None = None) -> None:
        self._forced_limits = limits

    def refusal(self, x: Tensor) -> str | None:
        if x.dtype not in _DTYPES:
            return f"it takes float32, float16 and bfloat16, and the input is {x.dtype}"
        if x.is_cuda:
            return _device_refusal(x.get_device())
        if x.is_cpu and _INTERPRETED:
            return None
        return (
            f"it needs a CUDA tensor (or TRITON_INTERPRET=1, for one on the CPU), "
            f"and the input is on {x.device}"
        )

    def moments(self, x: Tensor) -> Tensor:
        return self._joined(self._span_moments(x, None, self._plan(x)), 1)[0]

    def kept_moments(self, x: Tensor, bounds: Tensor) -> Tensor:
        return self._joined(self._span_moments(x, bounds.contiguous(), self._plan(x)), 1)[0]

    def apply(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        stats: Tensor,
        settings: Settings,
    ) -> Tensor:
        y = torch.empty_like(x)
        affine = _affine(weight, bias, settings)
        _sweep(apply_kernel, self._plan(x), x, residual, y, stats.contiguous(), *affine)
        return y

    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        parts, grad_residual = _span_sums(grad, saved, settings, self._plan(saved.x))
        return parts[0] if len(parts) == 1 else parts.sum(0), grad_residual

    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        found = Gradients(torch.empty_like(saved.x), None, None, None)
        parts = sums.contiguous(), 1
        _finish_backward(grad, saved, parts, found, settings, self._plan(saved.x))
        return found.x

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        plan = self._plan(x)
        y, stats = torch.empty_like(x), _table(x, STAT_ROWS)
        filtering = settings.threshold != math.inf
        parts: tuple[Any, ...] = _NO_PARTS
        if plan.splits > 1:
            most = plan.tile.parts
            parts = _counted(self._joined(self._span_moments(x, None, plan), most))
            if filtering:
                kept = _table(x, plan.splits, 3)
                _sweep(
                    filter_kernel, plan, x, kept, stats, *parts, settings.threshold, settings.eps
                )
                parts = _counted(self._joined(kept, most))
        method = filtering, settings.threshold, settings.variance_floor
        rest = *_running(running), *parts, *method, *_affine(weight, bias, settings)
        _sweep(forward_kernel, plan, x, residual, y, stats, tally, *rest)
        return y, stats

    def backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        x, weight, bias, _, extra = saved
        plan = self._plan(x)
        parts: tuple[Any, ...] = _NO_PARTS
        if plan.splits > 1:
            sums, grad_residual = _span_sums(grad, saved, settings, plan)
            if plan.splits > plan.tile.parts:
                sums = sums.sum(0, keepdim=True)
            parts = _counted(sums)
            if grad_residual is not None:
                grad, settings = grad_residual, settings._replace(activation=None)
        else:
            grad_residual = None if extra is None else torch.empty_like(x)
        found = Gradients(
            torch.empty_like(x),
            None if weight is None else torch.empty_like(weight),
            None if bias is None else torch.empty_like(bias),
            grad_residual,
        )
        _finish_backward(grad, saved, parts, found, settings, plan)
        return found

    def _limits(self, tensor: Tensor) -> Limits:
        return self._forced_limits or _device_limits(tensor.get_device())

    def _plan(self, x: Tensor) -> Plan:
        return plan_for(*layout.extent(x), x.element_size(), self._limits(x))

    def _span_moments(self, x: Tensor, bounds: Tensor | None, plan: Plan) -> Tensor:
        parts = _table(x, plan.splits, 3)
        _sweep(moments_kernel, plan, x, parts, bounds)
        return parts

    def _joined(self, table: Tensor, most: int) -> Tensor:
        """Moments of parts, (parts, 3, C), joined until at most `most` parts remain."""
        while (parts := table.shape[0]) > most:
            room, channels = self._limits(table).parts, table.shape[2]
            run = min(power_of_two(ceil_div(parts, most)), room)
            width = min(room // run, 16)
            grid = ceil_div(channels, width), ceil_div(parts, run)
            out = table.new_empty((grid[1], 3, channels))
            _launch(join_kernel, grid, 8, ALL_REGISTERS, (table, out, parts, channels, width, run))
            table = out
        return table


BACKEND = Triton()


def _span_sums(
    grad: Tensor, saved: Saved, settings: Settings, plan: Plan
) -> tuple[Tensor, Tensor | None]:
    x, weight, bias, stats, extra = saved
    parts = _table(x, plan.splits, 2)
    grad_residual = None if extra is None else torch.empty_like(x)
    affine = _affine(weight, bias, settings)
    _sweep(sums_kernel, plan, grad, x, extra, grad_residual, stats, parts, *affine)
    return parts, grad_residual


def _finish_backward(
    grad: Tensor,
    saved: Saved,
    parts: tuple[Any, ...],
    out: Gradients,
    settings: Settings,
    plan: Plan,
) -> None:
    # Whoever made the sums has written the residual's gradient too.
    residual = (saved.extra, out.residual) if parts is _NO_PARTS else (None, None)
    floored = settings.variance_floor > 0
    if floored or plan.tile.held:  # two more numbers per channel, or up to three held tiles
        plan = plan._replace(registers=ALL_REGISTERS)
    rest = *parts, floored, settings.variance_floor, *_affine(saved.weight, saved.bias, settings)
    _sweep(backward_kernel, plan, grad, saved.x, *residual, saved.stats, *out[:3], *rest)


def _table(x: Tensor, *rows: int) -> Tensor:
    return x.new_empty((*rows, x.shape[1]), dtype=torch.float64)


def _counted(parts: Tensor) -> tuple[Tensor, int]:
    return parts, parts.shape[0]


def _affine(weight: Tensor | None, bias: Tensor | None, settings: Settings) -> tuple[Any, ...]:
    """The kernels' arguments from `weight` to ACTIVATION."""
    return (
        weight,
        0 if weight is None else weight.stride(0),
        bias,
        0 if bias is None else bias.stride(0),
        settings.eps,
        settings.target_mean,
        settings.target_std,
        settings.activation,
    )


def _running(running: Running | None) -> tuple[Any, ...]:
    """`forward_kernel`'s arguments from `running_mean` to `momentum`."""
    if running is None:
        return None, 0, None, 0, None, 0.0
    mean, var, momentum = running
    either = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, float(momentum))
    return mean, mean.stride(0), var, var.stride(0), *either


def _sweep(kernel: Any, plan: Plan, *arguments: Any) -> None:
    """Launch a kernel that walks over x. Its last arguments are the plan's."""
    grid = plan.blocks, plan.splits
    _launch(kernel, grid, plan.warps, plan.registers, (*arguments, *plan.sizes, plan.tile))


def _launch(
    kernel: Any, grid: tuple[int, int], warps: int, registers: int, arguments: tuple[Any, ...]
) -> None:
    # Left to fuse multiplies with adds, the compiler could round backward unlike forward.
    options = {"num_warps": warps, "enable_fp_fusion": False}
    if torch.version.hip is None:
        options["maxnreg"] = registers
    # Triton launches on the current device's current stream, wherever the tensors lie. Its
    # interpreter computes in NumPy, which would warn of every inf and NaN.
    with (
        np.errstate(all="ignore") if _INTERPRETED else torch.cuda.device(arguments[0].get_device())
    ):
        kernel[grid](*arguments, **options)


@cache
def _device_limits(index: int) -> Limits:
    if _INTERPRETED:  # it runs one program at a time, so few and large ones are quickest
        return Limits(processors=1, held=2**18, warps=256)
    return Limits(torch.cuda.get_device_properties(index).multi_processor_count)


@cache
def _device_refusal(index: int) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    if major < 7:
        return f"it needs compute capability 7.0 or later, and cuda:{index} has {major}.{minor}"
    return None
