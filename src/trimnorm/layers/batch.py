"""Filtered batch norm layers."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from trimnorm._torch import BatchNorm, assert_in_graph, is_exporting
from trimnorm.kernels import checks, dispatch, route
from trimnorm.kernels.activations import activate
from trimnorm.kernels.contract import Inputs, Running
from trimnorm.layers.base import FilteredNorm


class FilteredBatchNorm(FilteredNorm, BatchNorm):
    """Batch norm whose statistics leave out outliers: y = γ·(s·x̂ + m) + β.

    Takes the stock layer's arguments, and:

    Args:
        threshold: values further than this many deviations from the channel's mean have no say
            in the statistics. They are still normalised, not clipped. None turns filtering off.
        target_mean: m.
        target_std: s.
        variance_floor: the kept variance is at least this share of the unfiltered one.
        activation: such as "relu", fused. `layer(x, residual=r)` is activation(norm(x) + r).

    m and s are folded into `running_mean`, `running_var` and `eps`, so that in eval mode this is
    the stock layer to any tool that reads those.
    """

    _registrars: ClassVar[list[Callable[[Any], None]]] = []

    @classmethod
    def _for_every_subclass(cls, register: Callable[[Any], None]) -> None:
        """Those that exist, and those that are yet to be defined."""
        cls._registrars.append(register)
        waiting = [cls]
        for subclass in waiting:
            register(subclass)
            waiting += subclass.__subclasses__()

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for register in cls._registrars:
            register(cls)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        threshold: float | None = 4.0,
        target_mean: float = 0.0,
        target_std: float = 1.0,
        variance_floor: float = 0.01,
        activation: str | None = None,
    ) -> None:
        settings = checks.checked_settings(
            threshold, eps, target_mean, target_std, variance_floor, activation
        )
        # The stock constructor resets the running statistics, which needs this.
        self._target = settings.target_mean, settings.target_std
        folded_eps = settings.eps / settings.target_std**2
        super().__init__(
            num_features, folded_eps, momentum, affine, track_running_stats, device, dtype
        )
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._configure(settings, num_features)

    def reset_running_stats(self) -> None:
        """Back to μ = 0 and v = 1, folded."""
        super().reset_running_stats()
        if self.track_running_stats and self._target != (0, 1):
            assert self.running_mean is not None
            assert self.running_var is not None
            var = 1 / self.target_std**2
            self.running_var.fill_(var)
            self.running_mean.fill_(0 - self.target_mean * math.sqrt(var + self.eps))

    def _normalise(self, input: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        settings = self._settings(activation)
        weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        # As in the stock layer, the tensors count: pruning tools may leave `num_features` behind.
        sized = mean if weight is None else weight
        channels = self.num_features if sized is None else sized.numel()
        if not torch.jit.is_tracing():  # where each check of a shape would raise a warning
            self._check_input_dim(input)
            checks.check_channels(input, channels)
            checks.check_tensors(
                input, residual, weight=weight, bias=bias, running_mean=mean, running_var=var
            )
        if not self.training and mean is not None:
            eps = self.eps or 1e-37  # a frozen norm may have 0, which torch 2.11 refuses
            z = F.batch_norm(input, mean, var, weight, bias, False, 0.0, eps)
            return activate(z, residual, settings.activation)

        if mean is not None and is_exporting():
            _refuse_a_switch_to_eval(input.device)
        group = self._group()
        checks.check_batch(input, settings, synchronised=group is not None)
        if group is None:
            self._warn_once(input.numel(), channels, settings)
        steps = self.num_batches_tracked if self.training and self.track_running_stats else None
        running = None
        if self.track_running_stats and mean is not None and var is not None:
            running = Running(mean, var, self._momentum(steps, input), steps)
        tally = self._tally.open_for(input, channels)
        inputs = Inputs(input, weight, bias, residual)
        y = route.normalise(inputs, settings, running, tally, group)[0]
        if running is None and steps is not None:
            steps.add_(1)
        return y

    def _plain_eps(self) -> float:
        return self.eps * self._target[1] ** 2

    def _group(self) -> "dist.ProcessGroup | None":
        return None

    def _momentum(self, steps: Tensor | None, x: Tensor) -> float | Tensor:
        if self.momentum is not None:
            return checks.number("momentum", self.momentum)
        if steps is None:
            return 0.0
        # A tensor: reading the count would wait for the device, and recompile at every step.
        return 1 / (steps.to(dispatch.table_dtype(x, dispatch.choice.forced)) + 1)


def _refuse_a_switch_to_eval(device: torch.device) -> None:
    """Make an exported training graph raise if a tool turns its batch norms to eval mode.

    torchao does so by rewriting each `batch_norm` call, and our training graph has none. So this
    adds a tiny one, which gives 0 by its batch's statistics and 1 by its running ones.
    """
    mean, var, weight, bias = (torch.full((1,), v, device=device) for v in (0.0, 1.0, 1.0, 0.0))
    probe = F.batch_norm(torch.ones(2, 1, device=device), mean, var, weight, bias, training=True)
    assert_in_graph(
        probe.sum() < 1,
        "a filtered norm that was exported in train mode cannot be moved to eval mode; call "
        "model.eval() before exporting, or trimnorm.revert(model) to switch modes afterwards",
    )


class FilteredBatchNorm1d(FilteredBatchNorm, nn.BatchNorm1d):
    __doc__ = FilteredBatchNorm.__doc__


class FilteredBatchNorm2d(FilteredBatchNorm, nn.BatchNorm2d):
    __doc__ = FilteredBatchNorm.__doc__


class FilteredBatchNorm3d(FilteredBatchNorm, nn.BatchNorm3d):
    __doc__ = FilteredBatchNorm.__doc__
