"""What a model is trained to do: its loss, its metrics and its evaluation."""

from collections.abc import Collection, Mapping
from pathlib import Path

from trimnorm.datasets import Data
from trimnorm.models import ModelConfig
from trimnorm.tasks.detection import Detection
from trimnorm.tasks.own_metrics import OwnMetrics
from trimnorm.tasks.supervised import Classification, Regression
from trimnorm.tasks.task import Task

# A trial gets the first that suits its data.
TASKS: tuple[type[Task], ...] = (Detection, Classification, Regression)
BUILT_IN_METRICS = tuple(dict.fromkeys(m.key for task in TASKS[::-1] for m in task.reported()))


def build_task(
    model: ModelConfig, data: Data, base: Path, metrics: Mapping[str, str] | None = None
) -> Task:
    """Return the task that suits the data. `metrics` has the user's module:function by name."""
    task = next(task for task in TASKS if task.suits(data))
    return task(model, data, base, OwnMetrics(metrics or {}, base))


def task_of_results(keys: Collection[str], models: Collection[str] = ()) -> type[Task]:
    """Return the task of a stored study, by its models' names and then its metrics' keys."""

    def fit(task: type[Task]) -> tuple[bool, int, bool]:
        # The name tells even where every trial failed before its first evaluation.
        named = any(name.startswith(task.models) for name in models)
        return named, sum(metric.key in keys for metric in task.metrics), task is Classification

    return max(TASKS, key=fit)
