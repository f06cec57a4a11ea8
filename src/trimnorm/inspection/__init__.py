"""A model's outliers, the inputs behind them, and the number formats that fit it."""

from trimnorm.inspection.measure.spikes import Spike
from trimnorm.inspection.result import Inspection
from trimnorm.inspection.run import inspect
from trimnorm.inspection.watcher import Watcher, watch

__all__ = ["Inspection", "Spike", "Watcher", "inspect", "watch"]
