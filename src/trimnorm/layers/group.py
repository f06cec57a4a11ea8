"""Filtered group norm, for one or two images per device."""

import math
from typing import Any

import torch
from torch import Tensor, fx, nn

from trimnorm.kernels import channels, checks, layout, route
from trimnorm.kernels.activations import activate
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

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_fx_leaf(input, residual)
        settings = self._settings()
        if not torch.jit.is_tracing():  # where each check of a shape would raise a warning
            checks.check_channels(input, self.num_channels)
            checks.check_tensors(input, residual, weight=self.weight, bias=self.bias)
        sets = input.shape[0] * self.num_groups
        size = self.num_channels // self.num_groups * math.prod(input.shape[2:])
        self._warn_once(input.numel(), sets, settings)

        # To the kernels, each sample's group is one channel of a batch of one.
        bare = settings._replace(activation=None)
        z, stats = route.normalise(Inputs(input.reshape(1, sets, size)), bare)
        tally = self._tally.open_for(input, 1)
        if tally is not None and sets:
            tally.add_(channels.tally_step(stats).mean(1, keepdim=True))

        z = z.reshape(input.shape)
        per_channel = [-1] + [1] * (input.dim() - 2)
        if self.weight is not None and self.bias is not None:
            z = torch.addcmul(self.bias.view(per_channel), z, self.weight.view(per_channel))
        elif self.weight is not None:
            z = z * self.weight.view(per_channel)
        z = layout.laid_out_like(input, z.to(input.dtype))
        return activate(z, residual, settings.activation)
