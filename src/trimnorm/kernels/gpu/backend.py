"""The launches: which stages of the two kernels serve a call, and with what."""

import math
from collections.abc import Sequence
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from trimnorm.kernels import contract, layout
from trimnorm.kernels.base import Backend
from trimnorm.kernels.contract import Codes, Gradients, Inputs, Running, Saved, Settings
from trimnorm.kernels.gpu import entry
from trimnorm.kernels.gpu.activations import NAMES
from trimnorm.kernels.gpu.entry import FILTER, FILTERED, MEASURE, PARAMETERS, RANGE, TOTAL, WRITE
from trimnorm.kernels.gpu.launch import Call, backward_call, forward_call, rebuild_call
from trimnorm.kernels.gpu.launch import launch as _launch
from trimnorm.kernels.gpu.plan import Limits, Plan, plan_for
from trimnorm.kernels.gpu.tiles import INTERPRETED

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_INTERPRETED = bool(INTERPRETED)


class Triton(Backend):
    name = "triton"
    activations = NAMES

    def __init__(self, limits: Limits | None = None) -> None:
        self._forced_limits = limits

    def refusal(self, x: Tensor) -> str | None:
        if x.dtype not in _DTYPES:
            return f"it takes float32, float16 and bfloat16, and the input is {x.dtype}"
        if x.is_cuda or (x.is_cpu and _INTERPRETED):  # the self-check judges each GPU
            return None
        return (
            f"it needs a CUDA tensor (or TRITON_INTERPRET=1, for one on the CPU), "
            f"and the input is on {x.device}"
        )

    def code_bytes(self, x: Tensor, bits: int, columns: int) -> int:
        return columns * ((x.numel() // columns * bits + 7) // 8)

    def rebuild(self, codes: Codes, out: Tensor, activation: str | None) -> None:
        plan, flags = self._plan(out), 0 if activation is None else entry.ACTIVATED
        _launch(rebuild_call(plan, codes, out, activation), flags, 1, plan.splits)

    def forward(
        self,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        y = torch.empty_like(inputs.x)
        return y, self._forward_into(y, inputs, settings, running, tally, codes)

    def backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        plan, found = self._plan(saved.x), _new_gradients(saved)
        splits, flags = plan.splits, _flags(settings)
        sums = saved.stats if splits == 1 else layout.new_table(saved.x, 2 * splits)  # or unused
        call = backward_call(plan, grad, saved, settings, found, sums)
        if splits == 1:
            _launch(call, flags | MEASURE | PARAMETERS | WRITE, 1, 1)
        else:
            _launch(call, flags | MEASURE, splits, splits)
            _launch(call, flags | PARAMETERS | WRITE, splits, splits)
        return found

    def forward_in_steps(
        self,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        group: "dist.ProcessGroup",
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Forward over all ranks, whose moments take the place of the spans' in `sums`."""
        x, ranks = inputs.x, group.size()
        plan, y, stats = self._plan(x), torch.empty_like(x), layout.new_table(x, contract.STAT_ROWS)
        splits, flags = plan.splits, _flags(settings)
        sums = layout.new_table(x, max(splits, ranks), contract.STAT_ROWS)
        call = forward_call(plan, inputs, settings, running, tally, y, stats, sums, codes)
        rounds = [(MEASURE | RANGE, contract.COUNT), (FILTER | FILTERED, contract.KEPT)]
        for stages, row in rounds if flags & FILTERED else rounds[:1]:
            _launch(call, stages, ranks, splits)
            _launch(call, stages & FILTERED | TOTAL, splits, 1)
            everyones = list(sums[:ranks, row : row + 3].unbind())
            dist.all_gather(everyones, stats[row : row + 3], group=group)
        _launch(call, flags | WRITE, ranks, splits)
        return y, stats

    def backward_in_steps(
        self, grad: Tensor, saved: Saved, settings: Settings, group: "dist.ProcessGroup | None"
    ) -> Gradients:
        found = _new_gradients(saved)
        call, sums = self._sum_up(grad, saved, settings, found)
        dist.all_reduce(sums, group=group)
        _launch(call, _flags(settings) | WRITE, 1, call.plan.splits)
        return found

    def statistics(self, x: Tensor, settings: Settings) -> Tensor:
        return self._forward_into(
            None, Inputs(x), settings._replace(activation=None), None, None, None
        )

    def apply(
        self, inputs: Inputs, stats: Tensor, settings: Settings, codes: Codes | None = None
    ) -> Tensor:
        """Write the output under given `stats`. The kernel settles them again, to the same bits."""
        plan, y, stats = self._plan(inputs.x), torch.empty_like(inputs.x), stats.contiguous()
        call = forward_call(plan, inputs, settings, None, None, y, stats, stats, codes)
        if codes is not None:
            _launch(call, RANGE, 1, plan.splits)
        _launch(call, _flags(settings) | FILTERED | WRITE, 1, plan.splits)
        return y

    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        g = None if saved.extra is None else torch.empty_like(saved.x)
        return self._sum_up(grad, saved, settings, (None, None, None, g))[1], g

    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        plan, out = self._plan(saved.x), torch.empty_like(saved.x)
        saved, found = saved._replace(extra=None), (out, None, None, None)
        call = backward_call(plan, grad, saved, settings, found, sums.contiguous())
        _launch(call, _flags(settings) | WRITE, 1, plan.splits)
        return out

    def _forward_into(
        self,
        y: Tensor | None,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        codes: Codes | None,
    ) -> Tensor:
        x = inputs.x
        plan, stats = self._plan(x), layout.new_table(x, contract.STAT_ROWS)
        splits, flags = plan.splits, _flags(settings)
        sums = stats if splits == 1 else layout.new_table(x, splits, contract.STAT_ROWS)
        call = forward_call(plan, inputs, settings, running, tally, y, stats, sums, codes)
        if splits == 1:
            _launch(
                call, flags | MEASURE | RANGE | (FILTER if flags & FILTERED else 0) | WRITE, 1, 1
            )
        else:
            _launch(call, MEASURE | RANGE, splits, splits)
            if flags & FILTERED:
                _launch(call, FILTER, splits, splits)
            _launch(call, flags | WRITE, splits, splits)
        return stats

    def _sum_up(
        self, grad: Tensor, saved: Saved, settings: Settings, found: Sequence[Tensor | None]
    ) -> tuple[Call, Tensor]:
        """All of backward but ∂L/∂x. Returns Σ g and Σ g·x̂, which are the call's only part."""
        plan = self._plan(saved.x)
        splits, flags = plan.splits, _flags(settings)
        sums = layout.new_table(saved.x, 2 * splits)
        call = backward_call(plan, grad, saved, settings, found, sums)
        if splits > 1:
            _launch(call, flags | MEASURE, splits, splits)
        _launch(call, flags | PARAMETERS | (MEASURE if splits == 1 else 0), splits, 1)
        return call, sums[:2]

    def _plan(self, x: Tensor) -> Plan:
        limits = self._forced_limits or _device_limits(x.get_device())
        return plan_for(*layout.extent(x), x.element_size(), limits)


BACKEND = Triton()


def _flags(settings: Settings) -> int:
    filtered = 0 if settings.threshold == math.inf else FILTERED
    return filtered if settings.activation is None else filtered | entry.ACTIVATED


def _new_gradients(saved: Saved) -> Gradients:
    x, weight, bias, extra = saved[:4]
    return Gradients(
        torch.empty_like(x),
        None if weight is None else torch.empty_like(weight),
        None if bias is None else torch.empty_like(bias),
        None if extra is None else torch.empty_like(x),
    )


@cache
def _device_limits(index: int) -> Limits:
    if _INTERPRETED:  # it runs one program at a time, so few and large ones are quickest
        return Limits(processors=1, held=2**18, warps=256)
    return Limits(torch.cuda.get_device_properties(index).multi_processor_count)
