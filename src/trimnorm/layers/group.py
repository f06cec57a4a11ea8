"""Filtered group norm, for one or two images per device."""

from typing import Any

import torch
from torch import Tensor, nn

from trimnorm.errors import UserError
from trimnorm.kernels import checks, route
from trimnorm.kernels.contract import Inputs
from trimnorm.layers.base import FilteredNorm


class FilteredGroupNorm(FilteredNorm, nn.GroupNorm):
    """`nn.GroupNorm`'s arguments, with the keywords of `FilteredBatchNorm2d`.

    The filter works within each group of each sample, in training and in eval mode alike.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        threshold: float | None = 4.0,
        target_mean: float = 0.0,
        target_std: float = 1.0,
        variance_floor: float = 0.0,
        activation: str | None = None,
    ) -> None:
        settings = checks.checked_settings(
            threshold, eps, target_mean, target_std, variance_floor, activation
        )
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._configure(settings, 1)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _normalise(self, input: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        settings = self._settings(activation)
        if not torch.jit.is_tracing():  # where each check of a shape would raise a warning
            checks.check_channels(input, self._channels())
            checks.check_tensors(input, residual, weight=self.weight, bias=self.bias)
        self._warn_once(input.numel(), input.shape[0] * self.num_groups, settings)
        inputs = Inputs(input, self.weight, self.bias, residual)
        tally = self._tally.open_for(input, 1)
        return route.normalise(inputs, settings, tally=tally, num_groups=self.num_groups)[0]

    def _channels(self) -> int:
        """As in the stock layer, γ counts: pruning tools may leave `num_channels` behind."""
        channels = self.num_channels if self.weight is None else self.weight.numel()
        if channels % self.num_groups:
            raise UserError(
                f"the layer's {channels} channels do not divide into its {self.num_groups} groups; "
                "set num_groups to a divisor"
            )
        return channels
