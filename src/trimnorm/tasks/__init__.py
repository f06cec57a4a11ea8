"""What a model is trained to do: its loss, its metrics and its evaluation."""

from collections.abc import Collection, Mapping
from pathlib import Path

from trimnorm.datasets import Data
from trimnorm.datasets.data import are_labels
from trimnorm.models import ModelConfig
from trimnorm.models.detectors import DETECTORS
from trimnorm.tasks.detection import Detection
from trimnorm.tasks.own_metrics import OwnMetrics
from trimnorm.tasks.residuals import MAE, R2
from trimnorm.tasks.supervised import Classification, Regression
from trimnorm.tasks.task import Task

BUILT_IN_METRICS = tuple(metric.key for metric in (*Regression.reported(), *Detection.metrics))


def build_task(
    model: ModelConfig, data: Data, base: Path, metrics: Mapping[str, str] | None = None
) -> Task:
    """Return the task that suits the data. `metrics` has the user's module:function by name."""
    own = OwnMetrics(metrics or {}, base)
    if data.info.task == "detection":
        return Detection(data, own)
    labelled = data.example is None or are_labels(data.example.targets)
    return (Classification if labelled else Regression)(model, data, base, own)


def task_of_results(keys: Collection[str], models: Collection[str] = ()) -> type[Task]:
    """Return the task of a stored study, by its metrics' keys or its models' names."""
    # The name tells even where every trial failed before its first evaluation.
    if DETECTORS.keys() & models or any(metric.key in keys for metric in Detection.metrics):
        return Detection
    return Regression if MAE.key in keys or R2.key in keys else Classification
