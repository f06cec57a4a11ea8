"""Train PyTorch models in less memory and through bad data, and ship them in narrow formats."""

import importlib
from typing import TYPE_CHECKING, Any

from trimnorm import formats, functional
from trimnorm.compression import compress
from trimnorm.guards.attach import add_guard
from trimnorm.guards.samples import SampleGuard
from trimnorm.guards.steps import StepGuard
from trimnorm.kernels.dispatch import backend
from trimnorm.layers import (
    FilteredBatchNorm1d,
    FilteredBatchNorm2d,
    FilteredBatchNorm3d,
    FilteredGroupNorm,
    SyncFilteredBatchNorm,
)
from trimnorm.migrations.pickles import register_old_modules
from trimnorm.surgery import calibrate, convert, revert, status

if TYPE_CHECKING:
    from trimnorm.inspection import inspect, watch
    from trimnorm.simulation import sensitivity, simulate, smooth
    from trimnorm.study.call import sweep

__all__ = [
    "FilteredBatchNorm1d",
    "FilteredBatchNorm2d",
    "FilteredBatchNorm3d",
    "FilteredGroupNorm",
    "SampleGuard",
    "StepGuard",
    "SyncFilteredBatchNorm",
    "add_guard",
    "backend",
    "calibrate",
    "compress",
    "convert",
    "formats",
    "functional",
    "inspect",
    "revert",
    "sensitivity",
    "simulate",
    "smooth",
    "status",
    "sweep",
    "watch",
]

register_old_modules()  # so that models pickled by earlier releases load


def __getattr__(name: str) -> Any:
    if name in ("inspect", "watch"):  # the inspector loads on first use
        return getattr(importlib.import_module("trimnorm.inspection"), name)
    if name in ("simulate", "sensitivity", "smooth"):
        return getattr(importlib.import_module("trimnorm.simulation"), name)
    if name == "sweep":
        return importlib.import_module("trimnorm.study.call").sweep
    raise AttributeError(f"module 'trimnorm' has no attribute {name!r}")
