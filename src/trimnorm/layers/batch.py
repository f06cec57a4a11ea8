"""Filtered batch norm layers."""

import math
from collections.abc import Callable
from typing import ClassVar, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from trimnorm._torch import BatchNorm, assert_in_graph, is_exporting
from trimnorm.errors import UserError
from trimnorm.kernels import checks, dispatch
from trimnorm.kernels.activations import activate
from trimnorm.kernels.contract import Inputs, Running, Settings
from trimnorm.layers.base import FilteredNorm


class FilteredBatchNorm(FilteredNorm, BatchNorm):
    """The base class of the filtered batch norms. `FilteredBatchNorm2d` has the arguments."""

    # Each is called with every new subclass, for libraries that look layers up by exact type.
    _subclass_callbacks: ClassVar[list[Callable[[type], None]]] = []

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        for callback in cls._subclass_callbacks:
            callback(cls)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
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
        # The stock constructor resets the running statistics and reads `affine`, which need these.
        self._target, self.activation = (settings.target_mean, settings.target_std), None
        folded_eps = settings.eps / settings.target_std**2
        super().__init__(
            num_features, folded_eps, momentum, affine, track_running_stats, device, dtype
        )
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._configure(settings, num_features)

    def reset_running_stats(self) -> None:
        """Reset to a mean of 0 and a variance of 1, with the target folded in."""
        super().reset_running_stats()
        if self.track_running_stats and self._target != (0, 1):
            assert self.running_mean is not None
            assert self.running_var is not None
            var = 1 / self.target_std**2
            self.running_var.fill_(var)
            self.running_mean.fill_(0 - self.target_mean * math.sqrt(var + self.eps))

    def reset_parameters(self) -> None:
        """Reset the running statistics, γ to 1 and β to 0."""
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _normalise(self, input: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
        inputs = Inputs(input, weight, bias, residual)
        if not self.training and mean is not None:
            if residual is not None or activation is not None:
                self._settings(activation)
                self._check_tensors(inputs)
            self._check_input_dim(input)
            eps = self.eps or 1e-37  # a frozen norm may have 0, which torch 2.11 refuses
            try:
                z = F.batch_norm(input, mean, var, weight, bias, False, 0.0, eps)
            except (RuntimeError, TypeError, ValueError):
                # Only now, so that evaluation takes the stock time. Our errors name a remedy.
                self._settings(activation)
                self._check_tensors(inputs)
                raise
            return activate(z, residual, activation)

        if mean is not None and is_exporting():
            _assert_train_mode_in_graph(input.device)
        steps = self.num_batches_tracked if self.training and self.track_running_stats else None
        running = None
        if self.track_running_stats and mean is not None and var is not None:
            momentum: float | Tensor = 0.0
            if self.momentum is not None:
                momentum = checks.number("momentum", self.momentum)
            elif steps is not None:
                # A tensor: reading the count would wait for the device, and recompile every step.
                momentum = 1 / (steps.to(dispatch.table_dtype(input, dispatch.choice.forced)) + 1)
            running = Running(mean, var, momentum, steps)
        y = self._by_batch(inputs, activation, running, self._group() if self.training else None)
        if running is None and steps is not None:
            steps.add_(1)
        return y

    def _check(self, inputs: Inputs, settings: Settings, synchronised: bool) -> int:
        channels = self._check_tensors(inputs)
        checks.check_batch(inputs.x, settings, synchronised)
        if not synchronised:
            self._warn_if_too_few(inputs.x.numel(), channels, settings)
        return channels

    def _check_tensors(self, inputs: Inputs) -> int:
        """Raise if the input does not fit the layer. Return the number of channels."""
        (x, weight, bias, residual), mean, var = inputs, self.running_mean, self.running_var
        # As in the stock layer, the tensors count: pruning tools may leave `num_features` behind.
        sized = mean if weight is None else weight
        channels = self.num_features if sized is None else sized.numel()
        if not torch.jit.is_tracing():  # where each check of a shape would raise a warning
            self._check_input_dim(x)
            checks.check_channels(x, channels)
            checks.check_tensors(
                x, residual, weight=weight, bias=bias, running_mean=mean, running_var=var
            )
        return channels

    def _plain_eps(self) -> float:
        return self.eps * self._target[1] ** 2

    def _group(self) -> "dist.ProcessGroup | None":
        """Return the ranks whose batches are joined in training, or None for this rank alone."""
        return None

    # Other libraries replace a batch norm by copying its attributes into a layer of their own.
    # Reading those attributes is the only step in which this layer has a say, so the two
    # properties below refuse where the copy would compute something else.

    @property
    def qconfig(self) -> NoReturn:
        # Read by torch's and timm's `convert_sync_batchnorm`, and by torch.ao's eager quantization.
        raise UserError(
            "this tool needs stock batch norms. In place of convert_sync_batchnorm or a trainer's "
            "sync-BN option, which would drop the filter, use trimnorm.convert(model, sync=True); "
            "before torch.ao.quantization or torch.jit.script, call trimnorm.revert(model)"
        )

    @property
    def affine(self) -> bool:
        """Whether the layer has γ and β. Reading it raises if the layer has an `activation`."""
        if self.activation is not None:
            raise UserError(
                f'a batch norm with activation="{self.activation}" does not give out `affine`, '
                "since tools that freeze or replace norms read that to build a copy, which would "
                "lack the activation. Call trimnorm.revert(model) first, or use a stock activation "
                "and convert(model, fuse=True). To test for γ, use `layer.weight is not None`"
            )
        return vars(self)["affine"]

    @affine.setter
    def affine(self, value: bool) -> None:
        vars(self)["affine"] = value

    def __dir__(self) -> list[str]:
        # torch.jit.trace and `inspect.getmembers` read every attribute that is listed.
        refused = {"qconfig"} if self.activation is None else {"qconfig", "affine"}
        return [name for name in super().__dir__() if name not in refused]


class FilteredBatchNorm2d(FilteredBatchNorm, nn.BatchNorm2d):
    """Batch norm for (N, C, H, W) input, whose statistics leave out outliers.

    It computes γ·(target_std·x̂ + target_mean) + β, where x̂ is normalised by the mean and variance
    of the values within `threshold`. Outliers are normalised like the rest, not clipped.

    The target is folded into `running_mean`, `running_var` and `eps`, so in eval mode this is the
    stock layer to any tool that reads those. At the default target, its checkpoints and those of
    `nn.BatchNorm2d` load both ways.

    Args:
        num_features: The number of channels, C.
        eps: Added to the variance.
        momentum: The batch's share in the updated running statistics. None gives a plain average.
        affine: Learn a scale γ and a shift β for each channel.
        track_running_stats: Keep running statistics. Without them, eval mode filters too.
        device: The device of the parameters and buffers.
        dtype: Their type.
        bias: With False, learn γ but no β.
        threshold: Values further than this many standard deviations from their channel's mean are
            left out of the statistics. It must exceed 1. None turns filtering off.
        target_mean: The mean of the normalised values, before γ and β.
        target_std: Their standard deviation.
        variance_floor: The filtered variance is at least this share of the unfiltered one, which
            bounds the output of a nearly constant channel. With 0 the filter is the paper's.
        activation: "relu", "relu6", "leaky_relu" (slope 0.01), "hardswish", "silu" or "gelu"
            (exact), applied last and inside the kernel. The layer then has no stock equivalent:
            call `revert` before you freeze it, or fold it into a convolution.

    Examples:
        >>> norm = trimnorm.FilteredBatchNorm2d(64, activation="relu")
        >>> x = torch.randn(8, 64, 14, 14)
        >>> y = norm(x)  # relu(norm(x))
        >>> y = norm(x, residual=x)  # relu(norm(x) + x)
    """


class FilteredBatchNorm1d(FilteredBatchNorm, nn.BatchNorm1d):
    """Batch norm for (N, C) or (N, C, L) input, whose statistics leave out outliers.

    It also takes `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`,
    `threshold`, `target_mean`, `target_std`, `variance_floor` and `activation`, which
    `FilteredBatchNorm2d` describes.

    Args:
        num_features: The number of channels, C.

    Examples:
        >>> norm = trimnorm.FilteredBatchNorm1d(16, threshold=3)
        >>> y = norm(torch.randn(128, 16))
    """


class FilteredBatchNorm3d(FilteredBatchNorm, nn.BatchNorm3d):
    """Batch norm for (N, C, D, H, W) input, whose statistics leave out outliers.

    It also takes `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`,
    `threshold`, `target_mean`, `target_std`, `variance_floor` and `activation`, which
    `FilteredBatchNorm2d` describes.

    Args:
        num_features: The number of channels, C.

    Examples:
        >>> norm = trimnorm.FilteredBatchNorm3d(16)
        >>> y = norm(torch.randn(2, 16, 8, 8, 8))
    """


def _assert_train_mode_in_graph(device: torch.device) -> None:
    """Make an exported training graph raise if a tool switches its batch norms to eval mode.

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
