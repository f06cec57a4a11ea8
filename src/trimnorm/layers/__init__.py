"""The modules."""

from trimnorm.layers.batch import FilteredBatchNorm1d, FilteredBatchNorm2d, FilteredBatchNorm3d
from trimnorm.layers.group import FilteredGroupNorm
from trimnorm.layers.sync import SyncFilteredBatchNorm

__all__ = [
    "FilteredBatchNorm1d",
    "FilteredBatchNorm2d",
    "FilteredBatchNorm3d",
    "FilteredGroupNorm",
    "SyncFilteredBatchNorm",
]
