"""What a backend must do, and how much of it can be made of five steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from trimnorm.kernels import channels, groups, layout
from trimnorm.kernels.contract import (
    CODEBOOK_ROWS,
    Codes,
    Coding,
    Gradients,
    Inputs,
    Running,
    Saved,
    Settings,
)

Shortcut = Callable[[Inputs, Running | None, Tensor], Tensor]  # and the tally, to the output


class Backend(ABC):
    """One implementation of the method.

    x is dense and not empty (see `layout`). Other tensors of x's shape have its dtype and layout.
    Per-channel parameters and buffers lie on its device, in any float dtype and with any stride.
    """

    name: str
    activations: Container[str | None]  # those that it has a form of
    writes_codes = True

    def stats_dtype(self, device: torch.device) -> torch.dtype:
        return torch.float64

    def refusal(self, x: Tensor) -> str | None:
        """Why this backend cannot serve x, if it cannot."""
        return None

    def shortcut(
        self, inputs: Inputs, settings: Settings, running: Running | None, num_groups: int
    ) -> Shortcut | None:
        """A quicker way, with autograd, for unsynchronised calls with this one's signature."""
        return None

    def new_codes(self, x: Tensor, coding: Coding, num_groups: int) -> Codes:
        """Room for the codes that a forward step writes if it is given them."""
        columns = x.shape[1] * (x.shape[0] if num_groups else 1)
        data = x.new_empty(self.code_bytes(x, coding.bits, columns), dtype=torch.uint8)
        return Codes(data, x.new_empty((CODEBOOK_ROWS, columns), dtype=torch.float32), coding)

    def code_bytes(self, x: Tensor, bits: int, columns: int) -> int:
        """The size of x's codes. Only for a backend that `writes_codes`, as is `rebuild`."""
        raise NotImplementedError

    def rebuild(self, codes: Codes, out: Tensor, activation: str | None) -> None:
        """Fill `out`, laid out as x was, with activation(d·SCALE + SHIFT) from the codes."""
        raise NotImplementedError

    @abstractmethod
    def forward(
        self,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Normalise x by its own statistics, and return the output and `stats`.

        It also updates `running` and `tally`, and fills `codes`.
        """

    @abstractmethod
    def forward_in_steps(
        self,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        group: "dist.ProcessGroup",
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Forward over the joined batch of `group`, whose ranks may use different backends.

        Each gathers all ranks' moments, a (3, C) table, and if it filters then their kept moments.
        """

    @abstractmethod
    def statistics(self, x: Tensor, settings: Settings) -> Tensor:
        """Measure x, and return `stats` without an output."""

    @abstractmethod
    def apply(
        self, inputs: Inputs, stats: Tensor, settings: Settings, codes: Codes | None = None
    ) -> Tensor:
        """Return activation(γ·(s·x̂ + m) + β + residual) under given `stats`, and fill `codes`."""

    @abstractmethod
    def backward_sums(
        self, grad: Tensor, saved: Saved, settings: Settings
    ) -> tuple[Tensor, Tensor | None]:
        """Σ g and Σ g·x̂ as a (2, C) tensor, where g is `grad` taken back through the activation.

        With `saved.extra`, also g itself, which is the residual's gradient.
        """

    @abstractmethod
    def backward_apply(
        self, grad: Tensor, saved: Saved, sums: Tensor, settings: Settings
    ) -> Tensor:
        """∂L/∂x. Never needs `saved.extra`: it then gets g, and no activation."""

    def backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        return self.backward_in_steps(grad, saved, settings, None)

    def backward_in_steps(
        self, grad: Tensor, saved: Saved, settings: Settings, group: "dist.ProcessGroup | None"
    ) -> Gradients:
        """One collective. γ and β get this rank's share, which data-parallel training reduces."""
        sums, grad_residual = self.backward_sums(grad, saved, settings)
        grad_weight, grad_bias = channels.parameter_gradients(
            sums, saved.weight, saved.bias, settings
        )
        if group is not None:
            dist.all_reduce(sums, group=group)
        if grad_residual is not None:
            grad, settings = grad_residual, settings._replace(activation=None)
        grad_x = self.backward_apply(grad, saved, sums, settings)
        return Gradients(grad_x, grad_weight, grad_bias, grad_residual)

    def group_forward(
        self,
        inputs: Inputs,
        settings: Settings,
        num_groups: int,
        tally: Tensor | None,
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        """A group norm's output and `stats`; see `groups`."""
        x, weight, bias, residual = inputs
        flat, residual = groups.as_channels(x, residual)
        table = self.statistics(groups.as_sets(flat.view(x.shape), num_groups), settings)
        stats = groups.by_sample(table, x, num_groups)
        groups.track(stats, tally)
        weight, bias = groups.repeated(x, weight, bias)
        y = self.apply(
            Inputs(flat, weight, bias, residual), groups.by_channel(stats, x), settings, codes
        )
        # Detached, since autograd lets nothing change a view in place, as a ReLU may.
        return layout.laid_out_like(x, y.view(x.shape)).detach(), stats

    def group_rebuild(self, codes: Codes, out: Tensor, activation: str | None) -> None:
        """As `rebuild`, from a group norm's codes."""
        flat = out if out.is_contiguous() else out.new_empty(out.shape)
        self.rebuild(codes, groups.as_channels(flat)[0], activation)
        if flat is not out:
            out.copy_(flat)

    def group_backward(self, grad: Tensor, saved: Saved, settings: Settings) -> Gradients:
        x, weight, bias, extra, stats, codes = saved
        flat, grad, extra = groups.as_channels(x, grad, extra)
        weights, biases = groups.repeated(x, weight, bias)
        saved = Saved(flat, weights, biases, extra, groups.by_channel(stats, x), codes)
        sums, grad_residual = self.backward_sums(grad, saved, settings)
        of_all_samples = sums.view(2, *x.shape[:2]).sum(1)
        parameters = channels.parameter_gradients(of_all_samples, weight, bias, settings)
        if grad_residual is not None:
            grad, settings = grad_residual, settings._replace(activation=None)
            grad_residual = layout.laid_out_like(x, grad_residual.view(x.shape))
        sums, weights = groups.shared_sums(sums, x, weight, stats.shape[2])
        grad_x = self.backward_apply(grad, saved._replace(weight=weights), sums, settings)
        return Gradients(layout.laid_out_like(x, grad_x.view(x.shape)), *parameters, grad_residual)


class Stepwise(Backend):
    """A backend that only measures, and leaves the per-channel arithmetic to torch."""

    arithmetic: ModuleType = channels  # `join`, `bounds` and `settle` for its kind of table

    @abstractmethod
    def moments(self, x: Tensor) -> Tensor:
        """Return each channel's count, mean and variance, as a (3, C) tensor."""

    @abstractmethod
    def kept_moments(self, x: Tensor, bounds: Tensor) -> Tensor:
        """Return the moments of the values within `bounds`, (2, C); all 0 where there are none."""

    def forward(
        self,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run the steps one by one. A fast backend overrides this and merges them."""
        return self.forward_in_steps(inputs, settings, running, tally, None, codes)

    def statistics(self, x: Tensor, settings: Settings) -> Tensor:
        return self._statistics_in_steps(x, settings, None)

    def forward_in_steps(
        self,
        inputs: Inputs,
        settings: Settings,
        running: Running | None,
        tally: Tensor | None,
        group: "dist.ProcessGroup | None",
        codes: Codes | None = None,
    ) -> tuple[Tensor, Tensor]:
        stats = self._statistics_in_steps(inputs.x, settings, group)
        channels.track(stats, settings, running and running.unversioned(), tally)
        return self.apply(inputs, stats, settings, codes), stats

    def _statistics_in_steps(
        self, x: Tensor, settings: Settings, group: "dist.ProcessGroup | None"
    ) -> Tensor:
        kept = everything = self._of_all_ranks(self.moments(x), group)
        bounds = self.arithmetic.bounds(everything, settings)
        if settings.threshold != math.inf:
            kept = self._of_all_ranks(self.kept_moments(x, bounds), group)
        return self.arithmetic.settle(everything, kept, bounds, settings)

    def _of_all_ranks(self, moments: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        if group is None:
            return moments
        parts = moments.new_empty((group.size(), *moments.shape))
        dist.all_gather(list(parts.unbind()), moments, group=group)
        return self.arithmetic.join(parts)
