"""The backend's steps as runs of stages, and tensors as addresses."""

import math
import platform
from collections.abc import Callable

import torch
from numba.core.registry import cpu_target
from torch import Tensor

from trimnorm.kernels import channels, contract, layout
from trimnorm.kernels.base import Stepwise
from trimnorm.kernels.contract import Codes, Gradients, Inputs, Running, Saved, Settings, Tensors
from trimnorm.kernels.cpu import coding, group_worker, job, stages, threads
from trimnorm.kernels.cpu.activations import CODES
from trimnorm.kernels.cpu.compiling import STORED_AS
from trimnorm.kernels.cpu.group_plan import group_plan_for
from trimnorm.kernels.cpu.memory import add_one, advise_huge_pages, empty_like
from trimnorm.kernels.cpu.plan import plan_for

# Without F16C an x86 processor converts float16 by calls that Numba cannot link.
_HAS_FLOAT16 = platform.machine().lower() not in ("x86_64", "amd64") or (
    "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]
)
_NO_CODING = contract.Coding(0, 0, 0.0, 0.0, 0.0)


class Numba(Stepwise):
    name = "numba"
    activations = CODES

    def refusal(self, x: Tensor) -> str | None:
        if not x.is_cpu:
            return f"it runs on the CPU, and the input is on {x.device}"
        if x.dtype not in STORED_AS or (x.dtype is torch.float16 and not _HAS_FLOAT16):
            return f"it has no kernel for {x.dtype} on this processor"
        return None

    def code_bytes(self, x: Tensor, bits: int, columns: int) -> int:
        _, channels, plane = layout.extent(x)
        line = plane if plane > 1 else channels
        return x.numel() // line * ((line * bits + 7) // 8) + coding.LANES

    def rebuild(self, codes: Codes, out: Tensor, activation: str | None) -> None:
        advise_huge_pages(out)
        _launch(
            stages.REBUILD,
            Tensors(out, out=out),
            contract.UNUSED._replace(activation=activation),
            codes,
        )

    def group_rebuild(self, codes: Codes, out: Tensor, activation: str | None) -> None:
        advise_huge_pages(out)
        settings = contract.UNUSED._replace(activation=activation)
        _launch_groups(stages.REBUILD, Tensors(out, out=out), settings, codes)

    def moments(self, x: Tensor) -> Tensor:
        stats = layout.new_table(x, contract.STAT_ROWS)
        _launch(stages.MOMENTS, Tensors(x, stats=stats))
        return stats[contract.COUNT : contract.COUNT + 3]

    def kept_moments(self, x: Tensor, bounds: Tensor) -> Tensor:
        stats = layout.new_table(x, contract.STAT_ROWS)
        stats[contract.LOW : contract.HIGH + 1] = bounds
        _launch(stages.KEPT_MOMENTS, Tensors(x, stats=stats))
        return stats[contract.KEPT : contract.KEPT + 3]

    def apply(
        self, inputs: Inputs, stats: Tensor, settings: Settings, codes: Codes | None = None
    ) -> Tensor:
        y = empty_like(inputs.x)
        _launch(stages.APPLY, Tensors(*inputs, stats, y), settings, codes)
        return y

    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        sums = saved.stats.new_empty(2, saved.x.shape[1])
        g = None if saved.extra is None else empty_like(saved.x)
        _launch(
            stages.BACKWARD_SUMS,
            Tensors(*saved[:5], grad=grad, grad_residual=g, sums=sums),
            settings,
            saved.codes,
        )
        return sums, g

    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        out = empty_like(saved.x)
        _launch(
            stages.BACKWARD_APPLY,
            Tensors(*saved[:5], out, grad=grad, sums=sums),
            settings,
            saved.codes,
        )
        return out

    def forward(
        self,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        y, wide = empty_like(inputs.x), _wide(inputs.x)
        stats = layout.new_table(inputs.x, contract.STAT_ROWS)
        steps = stages.UNFILTERED_FORWARD if settings.threshold == math.inf else stages.FORWARD
        fits = running is not None and _fits(running.mean, wide) and _fits(running.var, wide)
        mean, var, momentum = running[:3] if running and fits else (None, None, 0.0)
        tensors = Tensors(*inputs, stats, y, running_mean=mean, running_var=var, tally=tally)
        _launch(steps, tensors, settings, codes, momentum)
        if running is not None and not fits:
            channels.update_running(running.unversioned(), stats, settings)
        if running is not None and running.steps is not None:
            add_one(running.steps)
        return y, stats

    def backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        return _backward(_launch, grad, saved, settings)

    def group_forward(
        self,
        inputs: Inputs,
        settings: Settings,
        num_groups: int,
        tally: Tensor | None,
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        x, y = inputs.x, empty_like(inputs.x)
        stats = x.new_empty((x.shape[0], contract.STAT_ROWS, num_groups), dtype=torch.float64)
        steps = stages.UNFILTERED_FORWARD if settings.threshold == math.inf else stages.FORWARD
        _launch_groups(steps, Tensors(*inputs, stats, y, tally=tally), settings, codes)
        return y, stats

    def group_backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        return _backward(_launch_groups, grad, saved, settings)


BACKEND = Numba()


def _backward(
    launch: Callable[..., None], grad: Tensor, saved: Saved, settings: Settings
) -> Gradients:
    x, weight, bias, extra, _, codes = saved
    out, g = empty_like(x), None if extra is None else empty_like(x)
    wide = _wide(x)
    grad_weight = None if weight is None else torch.empty_like(weight, dtype=wide)
    grad_bias = None if bias is None else torch.empty_like(bias, dtype=wide)
    launch(
        stages.BACKWARD, Tensors(*saved[:5], out, grad_weight, grad_bias, g, grad), settings, codes
    )
    return Gradients(out, _typed_as(weight, grad_weight), _typed_as(bias, grad_bias), g)


def _launch(
    steps: stages.Stages,
    tensors: Tensors,
    settings: Settings = contract.UNUSED,
    codes: Codes | None = None,
    momentum: float | Tensor = 0.0,
) -> None:
    x, tensors = tensors.x, _with_wide_parameters(tensors)
    if codes is not None:
        tensors = tensors._replace(codes=codes.data, codebook=codes.codebook)
    plan = plan_for(steps, x.dtype, layout.extent(x), settings.activation, codes is not None)
    scratch = x.new_empty(plan.scratch, dtype=torch.float64)
    own_sums = scratch.data_ptr()
    *addresses, sums = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    addresses += sums or own_sums, own_sums + plan.table, own_sums + plan.partials
    record = job.pack(
        *addresses,
        *plan.numbers,
        *(codes.coding if codes else _NO_CODING),
        *settings[:-1],
        momentum,
    )
    threads.run(plan.program, record, threads.threads_for(plan.values))


def _launch_groups(
    steps: stages.Stages, tensors: Tensors, settings: Settings, codes: Codes | None
) -> None:
    x, stats, tensors = tensors.x, tensors.stats, _with_wide_parameters(tensors)
    if codes is not None:
        tensors = tensors._replace(codes=codes.data, codebook=codes.codebook)
    # A rebuild has no statistics, and any groups will do for it.
    extent, samples, groups = (
        layout.extent(x),
        x.shape[0],
        x.shape[1] if stats is None else stats.shape[2],
    )
    plan = group_plan_for(extent, samples, groups, x.dtype, settings.activation)
    team = threads.threads_for(x.numel())
    # The threads' frames; then, going back, each sample's share of the gradients of γ and β.
    shares = 0 if tensors.grad is None else 2 * samples * extent[1]
    scratch = x.new_empty(team * plan.frame + shares, dtype=torch.float64)
    frames = scratch.data_ptr()
    *addresses, _ = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    addresses += frames + 8 * team * plan.frame, frames, 0
    record = (
        job.pack(
            *addresses, *plan.numbers, *(codes.coding if codes else _NO_CODING), *settings[:-1], 0.0
        )
        + plan.batch
    )
    program = group_worker.program_for(
        steps, x.dtype, extent[2] > 1, settings.activation, codes is not None
    )
    threads.run(program, record, team)


def _with_wide_parameters(tensors: Tensors) -> Tensors:
    weight, bias, wide = tensors.weight, tensors.bias, _wide(tensors.x)
    if weight is not None and not _fits(weight, wide):
        tensors = tensors._replace(weight=weight.to(wide).contiguous())
    if bias is not None and not _fits(bias, wide):
        tensors = tensors._replace(bias=bias.to(wide).contiguous())
    return tensors


def _wide(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def _fits(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.is_contiguous()


def _typed_as(parameter: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    if parameter is None or gradient is None or gradient.dtype is parameter.dtype:
        return gradient
    return gradient.to(parameter.dtype)
