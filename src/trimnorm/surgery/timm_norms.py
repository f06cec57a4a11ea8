"""Filtered forms of timm's norms, which hold their dropout and activation. This imports timm."""

from timm.layers import norm, norm_act
from torch import Tensor, fx, nn

from trimnorm.layers import FilteredBatchNorm2d, FilteredGroupNorm, SyncFilteredBatchNorm
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.fused.pairs import does_nothing, fusible_activation


class _NormAct(FilteredNorm):
    """Runs timm's dropout and activation after the filtered norm. Only `convert` makes these.

    They subclass timm's layers too, so that timm's own tools keep the activation.
    """

    drop: nn.Module
    act: nn.Module

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(x, fx.Proxy):
            return self._as_fx_leaf(x, residual)
        if does_nothing(self.drop) and (activation := fusible_activation(self, self.act, x)):
            return self._normalise(x, residual, activation)
        return self.act(self.drop(super().forward(x, residual)))


class FilteredBatchNormAct2d(_NormAct, FilteredBatchNorm2d, norm_act.BatchNormAct2d):
    """The filtered form of `timm.layers.BatchNormAct2d`."""


class SyncFilteredBatchNormAct(_NormAct, SyncFilteredBatchNorm, norm_act.BatchNormAct2d):
    """The filtered form of `timm.layers.SyncBatchNormAct`."""


class FilteredGroupNormAct(_NormAct, FilteredGroupNorm, norm_act.GroupNormAct):
    """The filtered form of `timm.layers.GroupNormAct`."""


# For each stock class: its filtered form, and the one for `sync=True`.
FILTERED_CLASSES: dict[type[nn.Module], tuple[type[FilteredNorm], type[FilteredNorm]]] = {
    norm_act.BatchNormAct2d: (FilteredBatchNormAct2d, SyncFilteredBatchNormAct),
    norm_act.SyncBatchNormAct: (SyncFilteredBatchNormAct, SyncFilteredBatchNormAct),
    norm_act.GroupNormAct: (FilteredGroupNormAct, FilteredGroupNormAct),
    norm_act.GroupNorm1Act: (FilteredGroupNormAct, FilteredGroupNormAct),
    norm.GroupNorm: (FilteredGroupNorm, FilteredGroupNorm),
    norm.GroupNorm1: (FilteredGroupNorm, FilteredGroupNorm),
}
