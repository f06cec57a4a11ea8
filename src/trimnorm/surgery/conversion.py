"""Stock norms to filtered ones, in place."""

from torch import nn

from trimnorm.kernels.checks import checked_settings
from trimnorm.layers import (
    FilteredBatchNorm1d,
    FilteredBatchNorm2d,
    FilteredBatchNorm3d,
    SyncFilteredBatchNorm,
)

_FILTERED = {
    nn.BatchNorm1d: FilteredBatchNorm1d,
    nn.BatchNorm2d: FilteredBatchNorm2d,
    nn.BatchNorm3d: FilteredBatchNorm3d,
}


def convert(
    model,
    *,
    threshold=4.0,
    target_mean=0.0,
    target_std=1.0,
    variance_floor=0.0,
    sync=False,
    fuse=False,
):
    """Convert a fresh model's batch norms."""
    for layer in model.modules():
        if type(layer) in _FILTERED:
            settings = checked_settings(
                threshold, layer.eps, target_mean, target_std, variance_floor, None
            )
            layer.__class__ = SyncFilteredBatchNorm if sync else _FILTERED[type(layer)]
            if sync:
                layer.process_group = None
            layer._configure(settings, layer.num_features)
            layer.eps /= settings.target_std**2
            if (target_mean, target_std) != (0, 1):
                layer.reset_running_stats()
    return model
