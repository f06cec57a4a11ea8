"""The launches: which kernels serve a call, and with what."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimnorm.kernels import contract, layout
from trimnorm.kernels.activations import saves_output
from trimnorm.kernels.base import Backend
from trimnorm.kernels.contract import Gradients, Inputs, Running, Saved, Settings, Tensors
from trimnorm.kernels.gpu.activations import NAMES
from trimnorm.kernels.gpu.backward import backward_kernel, sums_kernel
from trimnorm.kernels.gpu.entry import Options, enter
from trimnorm.kernels.gpu.forward import apply_kernel, forward_kernel
from trimnorm.kernels.gpu.moments import filter_kernel, join_kernel, moments_kernel
from trimnorm.kernels.gpu.plan import ALL_REGISTERS, Limits, Plan, ceil_div, plan_for, power_of_two
from trimnorm.kernels.gpu.tiles import INTERPRETED

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_INTERPRETED = bool(INTERPRETED)
_PLAIN = Options()
_options = cache(Options)  # quicker than building one for each launch


class Triton(Backend):
    name = "triton"
    activations = NAMES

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

    def apply(self, inputs: Inputs, stats: Tensor, settings: Settings) -> Tensor:
        y, options = torch.empty_like(inputs.x), _options(settings.activation)
        tensors = Tensors(*inputs, stats.contiguous(), y)
        _pass(apply_kernel, self._plan(inputs.x), tensors, settings, options)
        return y

    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        parts, grad_residual = _span_sums(grad, saved, settings, self._plan(saved.x))
        return parts[0] if len(parts) == 1 else parts.sum(0), grad_residual

    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        out, parts = torch.empty_like(saved.x), sums.contiguous()[None]
        tensors = Tensors(*saved._replace(extra=None), out, grad=grad, sums=parts)
        _finish_backward(tensors, settings, self._plan(saved.x))
        return out

    def forward(
        self, inputs: Inputs, settings: Settings, running: Running | None, tally: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(inputs.x)
        return y, self._forward_into(y, inputs, settings, running, tally)

    def statistics(self, x: Tensor, settings: Settings) -> Tensor:
        return self._forward_into(None, Inputs(x), settings._replace(activation=None), None, None)

    def _forward_into(
        self,
        y: Tensor | None,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
    ) -> Tensor:
        x, parts = inputs.x, None
        plan, stats = self._plan(x), layout.new_table(x, contract.STAT_ROWS)
        filtered = settings.threshold != math.inf
        if plan.splits > 1:
            parts = self._joined(self._span_moments(x, None, plan), plan.tile.parts)
            if filtered:
                kept = layout.new_table(x, plan.splits, 3)
                _pass(filter_kernel, plan, Tensors(x, stats=stats, out=kept, sums=parts), settings)
                parts = self._joined(kept, plan.tile.parts)
        mean, var, momentum, steps = running or (None, None, 0.0, None)
        tensors = Tensors(
            *inputs, stats, y, running_mean=mean, running_var=var, tally=tally, sums=parts
        )
        options = _options(settings.activation, filtered=filtered)
        _pass(forward_kernel, plan, tensors, settings, options, momentum)
        if steps is not None:
            steps.add_(1)
        return stats

    def backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        x, weight, bias, extra, stats = saved
        plan, parts = self._plan(x), None
        if plan.splits > 1:
            parts, grad_residual = _span_sums(grad, saved, settings, plan)
            if plan.splits > plan.tile.parts:
                parts = parts.sum(0, keepdim=True)
            if grad_residual is not None:
                grad, extra, settings = grad_residual, None, settings._replace(activation=None)
        else:
            grad_residual = None if extra is None else torch.empty_like(x)
        found = Gradients(
            torch.empty_like(x),
            None if weight is None else torch.empty_like(weight),
            None if bias is None else torch.empty_like(bias),
            grad_residual,
        )
        tensors = Tensors(x, weight, bias, extra, stats, *found, grad, sums=parts)
        _finish_backward(tensors, settings, plan)
        return found

    def _limits(self, tensor: Tensor) -> Limits:
        return self._forced_limits or _device_limits(tensor.get_device())

    def _plan(self, x: Tensor) -> Plan:
        return plan_for(*layout.extent(x), x.element_size(), self._limits(x))

    def _span_moments(self, x: Tensor, bounds: Tensor | None, plan: Plan) -> Tensor:
        parts = layout.new_table(x, plan.splits, 3)
        _pass(moments_kernel, plan, Tensors(x, stats=bounds, out=parts))
        return parts

    def _joined(self, table: Tensor, most: int) -> Tensor:
        """Moments of parts, (parts, 3, C), joined until at most `most` parts remain."""
        while (parts := table.shape[0]) > most:
            room, channels = self._limits(table).parts, table.shape[2]
            run = min(power_of_two(ceil_div(parts, most)), room)
            width = min(room // run, 16)
            grid = ceil_div(channels, width), ceil_div(parts, run)
            out = table.new_empty((grid[1], 3, channels))
            arguments = table, out, parts, channels, width, run
            _launch(join_kernel, table, grid, 8, ALL_REGISTERS, arguments)
            table = out
        return table


BACKEND = Triton()


def _span_sums(
    grad: Tensor, saved: Saved, settings: Settings, plan: Plan
) -> tuple[Tensor, Tensor | None]:
    parts = layout.new_table(saved.x, plan.splits, 2)
    g = None if saved.extra is None else torch.empty_like(saved.x)
    options = _options(settings.activation, saves_output(settings.activation))
    _pass(sums_kernel, plan, Tensors(*saved, parts, grad=grad, grad_residual=g), settings, options)
    return parts, g


def _finish_backward(tensors: Tensors, settings: Settings, plan: Plan) -> None:
    floored = settings.variance_floor > 0
    if floored or plan.tile.held:  # two more numbers per channel, or up to three held tiles
        plan = plan._replace(registers=ALL_REGISTERS)
    options = _options(settings.activation, saves_output(settings.activation), floored=floored)
    _pass(backward_kernel, plan, tensors, settings, options)


def _pass(
    kernel: Any,
    plan: Plan,
    tensors: Tensors,
    settings: Settings = contract.UNUSED,
    options: Options = _PLAIN,
    momentum: float | Tensor = 0.0,
) -> None:
    """Launch a kernel that walks over x."""
    either = (0.0, momentum) if isinstance(momentum, Tensor) else (float(momentum), None)
    parts = 0 if tensors.sums is None else tensors.sums.shape[0]
    strided = tensors.weight, tensors.bias, tensors.running_mean, tensors.running_var
    strides = [0 if tensor is None else tensor.stride(0) for tensor in strided]
    constants = kernel, options, plan.tile
    arguments = tensors, *settings[:-1], *either, parts, *strides, *plan.sizes, *constants
    _launch(enter, tensors.x, (plan.blocks, plan.splits), plan.warps, plan.registers, arguments)


def _launch(
    kernel: Any, x: Tensor, grid: tuple[int, int], warps: int, registers: int, arguments: tuple
) -> None:
    # Left to fuse multiplies with adds, the compiler could round backward unlike forward.
    options = {"num_warps": warps, "enable_fp_fusion": False}
    if torch.version.hip is None:
        options["maxnreg"] = registers
    # Triton launches on the current device's current stream, wherever the tensors lie. Its
    # interpreter computes in NumPy, which would warn of every inf and NaN.
    with np.errstate(all="ignore") if _INTERPRETED else torch.cuda.device(x.get_device()):
        kernel.run(*arguments, grid=grid, warmup=False, **options)


@cache
def _device_limits(index: int) -> Limits:
    if _INTERPRETED:  # it runs one program at a time, so few and large ones are quickest
        return Limits(processors=1, held=2**18, warps=256)
    return Limits(torch.cuda.get_device_properties(index).multi_processor_count)


@cache
def _device_refusal(index: int) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return f"it needs compute capability 8.0 or later, and cuda:{index} has {major}.{minor}"
    return None
