"""The backend's steps as sets of stages, and tensors as addresses."""

import math
import platform

import torch
from numba.core.registry import cpu_target
from torch import Tensor

from trimnorm.kernels import channels, layout
from trimnorm.kernels.base import Backend
from trimnorm.kernels.contract import (
    COUNT,
    HIGH,
    KEPT,
    LOW,
    STAT_ROWS,
    Gradients,
    Running,
    Saved,
    Settings,
)
from trimnorm.kernels.cpu import job, threads
from trimnorm.kernels.cpu.memory import empty_like
from trimnorm.kernels.cpu.worker import STORED_AS, worker_for

_MOMENTS = job.PICK_CENTRE | job.SUM_ALL | job.FINISH_ALL
_KEPT_MOMENTS = job.LOAD_BOUNDS | job.SUM_KEPT | job.FINISH_KEPT
_APPLY = job.LOAD_AFFINE | job.APPLY
_UNFILTERED_FORWARD = _MOMENTS | job.SET_BOUNDS | job.SETTLE | _APPLY
_BACKWARD_SUMS = job.LOAD_AFFINE | job.SUM_GRAD | job.FINISH_GRAD
_BACKWARD_APPLY = job.LOAD_BOUNDS | job.LOAD_AFFINE | job.LOAD_SLOPES | job.APPLY_GRAD
_UNUSED = Settings(math.inf, 0.0, 0.0, 1.0, 0.0, None)

# The chunks of interleaved rows follow from the shape alone, and with them the order of the sums.
ROWS_PER_CHUNK = 128
MOST_CHUNKS = 64

# Without F16C an x86 processor converts float16 by calls that Numba cannot link.
_HAS_FLOAT16 = platform.machine().lower() not in ("x86_64", "amd64") or (
    "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]
)


class Numba(Backend):
    name = "numba"

    def refusal(self, x: Tensor) -> str | None:
        if not x.is_cpu:
            return f"it runs on the CPU, and the input is on {x.device}"
        if x.dtype not in STORED_AS or (x.dtype is torch.float16 and not _HAS_FLOAT16):
            return f"it has no kernel for {x.dtype} on this processor"
        return None

    def moments(self, x: Tensor) -> Tensor:
        stats = _new_stats(x)
        _launch(_MOMENTS, x, stats, _UNUSED)
        return stats[COUNT : COUNT + 3]

    def kept_moments(self, x: Tensor, bounds: Tensor) -> Tensor:
        stats = _new_stats(x)
        stats[LOW : HIGH + 1] = bounds
        _launch(job.PICK_CENTRE | _KEPT_MOMENTS, x, stats, _UNUSED)
        return stats[KEPT : KEPT + 3]

    def apply(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        stats: Tensor,
        settings: Settings,
    ) -> Tensor:
        y = empty_like(x)
        _launch(_APPLY, x, stats, settings, weight, bias, added=residual, out=y)
        return y

    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        x, weight, bias, stats, extra = saved
        sums, gated = stats.new_empty(2, x.shape[1]), None if extra is None else empty_like(x)
        _launch(
            _BACKWARD_SUMS,
            x,
            stats,
            settings,
            weight,
            bias,
            added=extra,
            grad=grad,
            gated=gated,
            sums=sums,
        )
        return sums, gated

    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        x, weight, bias, stats, _ = saved
        out = empty_like(x)
        _launch(_BACKWARD_APPLY, x, stats, settings, weight, bias, out=out, grad=grad, sums=sums)
        return out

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
        y, stats, wide = empty_like(x), _new_stats(x), _wide(x)
        stages = _UNFILTERED_FORWARD | (0 if settings.threshold == math.inf else _KEPT_MOMENTS)
        fused = running
        if running is not None and not (_fits(running.mean, wide) and _fits(running.var, wide)):
            fused = None
        _launch(
            stages,
            x,
            stats,
            settings,
            weight,
            bias,
            added=residual,
            out=y,
            running=fused,
            tally=tally,
        )
        if running is not None and fused is None:
            channels.update_running(running.unversioned(), stats, settings)
        return y, stats

    def backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        x, weight, bias, stats, extra = saved
        out, gated = empty_like(x), None if extra is None else empty_like(x)
        count, wide = x.shape[1], _wide(x)
        grad_weight = None if weight is None else weight.new_empty(count, dtype=wide)
        grad_bias = None if bias is None else bias.new_empty(count, dtype=wide)
        stages, wanted = _BACKWARD_SUMS | _BACKWARD_APPLY, (grad_weight, grad_bias)
        _launch(
            stages,
            x,
            stats,
            settings,
            weight,
            bias,
            added=extra,
            out=out,
            grad=grad,
            gated=gated,
            wanted=wanted,
        )
        return Gradients(out, _typed_as(weight, grad_weight), _typed_as(bias, grad_bias), gated)


BACKEND = Numba()


def _launch(
    stages: int,
    x: Tensor,
    stats: Tensor,
    settings: Settings,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    added: Tensor | None = None,
    out: Tensor | None = None,
    grad: Tensor | None = None,
    gated: Tensor | None = None,
    sums: Tensor | None = None,
    wanted: tuple[Tensor | None, Tensor | None] = (None, None),
    running: Running | None = None,
    tally: Tensor | None = None,
) -> None:
    rows, count, plane = layout.extent(x)
    wide, team = _wide(x), threads.threads_for(rows * count * plane)
    if weight is not None and not _fits(weight, wide):
        weight = weight.to(wide).contiguous()
    if bias is not None and not _fits(bias, wide):
        bias = bias.to(wide).contiguous()

    width = -(-count // job.MOST_LANES) * job.MOST_LANES
    # A power of two, which most thread counts divide.
    chunks = min(MOST_CHUNKS, 1 << (rows // (2 * ROWS_PER_CHUNK)).bit_length())
    partials = job.PARTIAL_ROWS * (team * job.MOST_LANES if plane > 1 else chunks * width)
    scratch = stats.new_empty((2 + job.TABLE_ROWS) * width + partials)
    own_sums = scratch.data_ptr()
    table = own_sums + 8 * 2 * width

    mean, var, momentum = running or (None, None, 0.0)
    tensors = x, out, added, grad, gated, weight, bias, mean, var, *wanted, stats, tally
    record = job.pack(
        *[0 if tensor is None else tensor.data_ptr() for tensor in tensors],
        own_sums if sums is None else sums.data_ptr(),
        table,
        table + 8 * job.TABLE_ROWS * width,
        *(rows, count, plane, width, chunks, job.ACTIVATIONS[settings.activation]),
        *settings[:5],
        momentum,
    )
    threads.run(worker_for(x.dtype), record, stages, plane == 1 and chunks > 1, team)


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.is_contiguous()


def _typed_as(parameter: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if parameter is None or gradient is None or gradient.dtype is parameter.dtype:
        return gradient
    return gradient.to(parameter.dtype)


def _new_stats(x: Tensor) -> Tensor:
    return x.new_empty((STAT_ROWS, x.shape[1]), dtype=torch.float64)
