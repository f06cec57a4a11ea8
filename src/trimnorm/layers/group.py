"""Filtered group norm."""

import torch
from torch import Tensor, nn
from torch.types import Device

from trimnorm.errors import UserError
from trimnorm.kernels import checks
from trimnorm.kernels.contract import Inputs, Settings
from trimnorm.layers.base import FilteredNorm

GROUPS_KEY = "num_groups"


class FilteredGroupNorm(FilteredNorm, nn.GroupNorm):
    """Group norm whose statistics leave out outliers, for one or two images per device.

    The filter works within each group of each sample, in training and in eval mode alike.

    It also takes `eps`, `affine`, `device`, `dtype`, `bias`, `threshold`, `target_mean`,
    `target_std`, `variance_floor` and `activation`, which `FilteredBatchNorm2d` describes.

    Args:
        num_groups: The number of groups, which must divide `num_channels`.
        num_channels: The number of channels, C, of an input of shape (N, C, ...).

    Examples:
        >>> norm = trimnorm.FilteredGroupNorm(32, 256, activation="silu")
        >>> y = norm(torch.randn(1, 256, 14, 14))
    """

    # Whether the state dict records `num_groups`, which the shape of no tensor shows. `convert`
    # sets it where a checkpoint without that entry would be ambiguous.
    _stores_groups = False
    _ATTRIBUTES = (*FilteredNorm._ATTRIBUTES, "_stores_groups")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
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
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._configure(settings, 1)

    def reset_parameters(self) -> None:
        """Reset γ to 1 and β to 0."""
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _normalise(self, input: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        inputs = Inputs(input, self.weight, self.bias, residual)
        return self._by_batch(inputs, activation, num_groups=self.num_groups)

    def _check(self, inputs: Inputs, settings: Settings, synchronised: bool) -> int:
        (input, weight, bias, residual), groups = inputs, self.num_groups
        if not torch.jit.is_tracing():  # where each check of a shape would raise a warning
            # As in the stock layer, γ counts: pruning tools may leave `num_channels` behind.
            channels = self.num_channels if weight is None else weight.numel()
            if channels % groups:
                raise UserError(
                    f"the layer's {channels} channels do not divide into its {groups} groups; "
                    "set num_groups to a divisor"
                )
            checks.check_channels(input, channels)
            checks.check_tensors(input, residual, weight=weight, bias=bias)
            if channels == groups and input.numel() == input.shape[0] * groups > 0:
                raise UserError(
                    f"an input of shape {tuple(input.shape)} has one value in each of {groups} "
                    "groups, so the output would be constant; use fewer groups, or leave this "
                    "layer out with convert(model, layers=...)"
                )
        self._warn_if_too_few(input.numel(), input.shape[0] * groups, settings)
        return 1

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._stores_groups:
            destination[prefix + GROUPS_KEY] = torch.tensor(self.num_groups, device=self._device())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state_dict = dict(state_dict)
        stored = state_dict.pop(prefix + GROUPS_KEY, None)
        if stored is None and self._stores_groups:
            from trimnorm.migrations.state_dicts import ambiguous_groups

            if message := ambiguous_groups(self, state_dict, prefix):
                error_msgs.append(message)
                return
        elif stored is not None and not stored.is_meta:
            groups = round(stored.item())  # an average of checkpoints is a float
            self._stores_groups |= groups != self.num_groups
            self.num_groups = groups
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
