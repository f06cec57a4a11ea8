"""Filtered and scaled batch norm for PyTorch."""

from typing import TYPE_CHECKING, Any

from trimnorm import functional
from trimnorm.kernels.dispatch import backend
from trimnorm.layers import (
    FilteredBatchNorm1d,
    FilteredBatchNorm2d,
    FilteredBatchNorm3d,
    FilteredGroupNorm,
    SyncFilteredBatchNorm,
)
