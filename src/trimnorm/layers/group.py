"""Filtered group norm, for one or two images per device."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm.errors import UserError
from trimnorm.kernels import checks, route
from trimnorm.kernels.contract import Inputs
from trimnorm.layers.base import FilteredNorm

GROUPS_KEY = "num_groups"


class FilteredGroupNorm(FilteredNorm, nn.GroupNorm):
    """`nn.GroupNorm`'s arguments, with the keywords of `FilteredBatchNorm2d`.

    The filter works within each group of each sample, in training and in eval mode alike.
    """

    # Set by `convert` where the first release made one group of each channel. No tensor shows the
    # groups, so such a layer adds them to its state dict, and one without them is that release's.
    _stores_groups = False
    _ATTRIBUTES = (*FilteredNorm._ATTRIBUTES, "_stores_groups")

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
        variance_floor: float = 0.01,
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

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._stores_groups:
            destination[prefix + GROUPS_KEY] = torch.tensor(self.num_groups, device=self._device())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict = dict(state_dict)
        stored = state_dict.pop(prefix + GROUPS_KEY, None)
        present = self.weight is None or prefix + "weight" in state_dict
        # A batch norm's weights, loaded with strict=False, were trained with no groups at all.
        grouped = present and prefix + "running_var" not in state_dict
        if stored is not None and not stored.is_meta:
            groups = round(stored.item())  # an average of checkpoints is a float
            self._stores_groups |= groups != self.num_groups  # as for a layer built by hand
            self.num_groups = groups
        elif stored is None and self._stores_groups and grouped:
            self.num_groups = self.num_channels
            warnings.warn(
                f"the checkpoint does not record the groups of {prefix.rstrip('.') or 'the layer'}"
                f", so it takes the {self.num_groups} that the first release's convert gave it; "
                "if the weights were trained with other groups, set its num_groups",
                stacklevel=2,
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)
