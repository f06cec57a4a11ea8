"""Trials gathered into arms, and arms into the groups within which they are compared."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard, TypeVar

from trimnorm.study.reporting.comparison import Curve, Difference, paired_difference, steps_to_reach
from trimnorm.study.schema import write_settings
from trimnorm.study.store.records import Json, StudyRecord, TrialRecord
from trimnorm.tasks import Task, task_of_results
from trimnorm.tasks.metrics import TRAIN_LOSS, VAL_LOSS, Metric

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Arm:
    """The trials that differ only in their seed."""

    trials: list[TrialRecord]

    @property
    def first(self) -> TrialRecord:
        return self.trials[0]

    @property
    def label(self) -> str:
        return self.first.label

    @cached_property
    def finished(self) -> list[TrialRecord]:
        return self.having("finished")

    def having(self, *statuses: str) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.status in statuses]

    def values(self, metric: Metric) -> dict[int, float]:
        """The final value by seed, of the trials that finished."""
        finals = {trial.seed: trial.metrics.get(metric.key) for trial in self.finished}
        return {seed: value for seed, value in finals.items() if is_number(value)}

    def lost(self, metric: Metric) -> set[int]:
        """The seeds that diverged, or that finished with a value that is not finite."""
        ran = {trial.seed for trial in self.having("finished", "diverged")}
        return ran - self.values(metric).keys()

    def values_at(self, metric: Metric, step: int) -> list[float]:
        """The values at one evaluation, of every trial that got that far."""
        lines = (line for trial in self.trials for line in lines_of(trial, "eval"))
        values = (line.get(metric.key) for line in lines if line["step"] == step)
        return [value for value in values if is_number(value)]


@dataclass(frozen=True)
class Group:
    """Every arm at one value of the lists in [data], [model] and [train]."""

    arms: list[Arm]

    @property
    def control(self) -> Arm:
        return self.arms[0]

    @cached_property
    def others(self) -> list[Arm]:
        return self.arms[1:]

    @property
    def condition(self) -> Json:
        return self.control.first.condition

    @property
    def title(self) -> str:
        """Empty for a study without lists."""
        settings = write_settings(self.condition)
        if "corrupt_fraction" not in self.condition:
            return settings
        return f"{'Corrupted' if self.condition['corrupt_fraction'] else 'Clean'} data ({settings})"

    def difference(self, arm: Arm, metric: Metric) -> Difference | None:
        return paired_difference(arm.values(metric), self.control.values(metric), len(self.others))

    def steps_to_control(self, arm: Arm) -> list[int | None]:
        """For each seed that both finished, the steps to the control's final training loss."""
        controls = {trial.seed: _losses(trial) for trial in self.control.finished}
        paired = (trial for trial in arm.finished if controls.get(trial.seed))
        return [steps_to_reach(_losses(trial), controls[trial.seed]) for trial in paired]


@dataclass(frozen=True)
class Summary:
    study: StudyRecord

    @cached_property
    def groups(self) -> list[Group]:
        conditions = gather(self.study.trials, lambda trial: trial.condition)
        return [
            Group([Arm(seeds) for seeds in gather(trials, lambda trial: trial.label)])
            for trials in conditions
        ]

    @cached_property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(trial.seed for trial in self.study.trials))

    @cached_property
    def _results(self) -> list[Json]:
        trials = self.study.trials
        return [row for trial in trials for row in (trial.metrics, *lines_of(trial, "eval"))]

    @cached_property
    def task(self) -> type[Task]:
        keys = {key for row in self._results for key in row}
        return task_of_results(keys, {trial.config.model.name for trial in self.study.trials})

    @cached_property
    def metrics(self) -> list[Metric]:
        """Those that some trial has a value for; a regression has no top-1, a detector no loss."""
        keys = {key for row in self._results for key, value in row.items() if is_number(value)}
        reported = self.task.reported()
        return [metric for metric in reported if metric.key in keys] or reported

    @cached_property
    def deciding(self) -> Metric:
        candidates = *self.task.deciding, VAL_LOSS, TRAIN_LOSS
        return next(metric for metric in candidates if metric in self.metrics)


def gather(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    """Group items by a key that need not be hashable, in order of first appearance."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(repr(key(item)), []).append(item)
    return list(groups.values())


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def caption(*parts: str) -> str:
    return " · ".join(filter(None, parts))


def lines_of(trial: TrialRecord, kind: str) -> list[Json]:
    return [line for line in trial.history if line.get("kind") == kind]


def _losses(trial: TrialRecord) -> Curve:
    lines = lines_of(trial, "train")
    return [(line["step"], line["loss"]) for line in lines if is_number(line["loss"])]
