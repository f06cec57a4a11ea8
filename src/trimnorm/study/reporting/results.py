"""Trials gathered into arms, and arms into the groups within which they are compared."""

import math
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeGuard, TypeVar

from trimnorm.common.names import composed
from trimnorm.common.tables import printable
from trimnorm.errors import UserError
from trimnorm.study.reporting.comparison import Difference, paired_difference, seeds_to_settle
from trimnorm.study.schema import Json, write_settings, write_value
from trimnorm.study.store.records import StudyRecord, TrialRecord
from trimnorm.tasks import Task, task_of_results
from trimnorm.tasks.metrics import TRAIN_LOSS, VAL_LOSS, Metric

Item = TypeVar("Item")
Name = tuple[str, ...]  # the words of a file's name, as users wrote them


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
        return self.with_status("finished")

    def with_status(self, *statuses: str) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.status in statuses]

    def values(self, metric: Metric) -> dict[int, float]:
        """The final value by seed, of the trials that finished."""
        finals = {trial.seed: trial.metrics.get(metric.key) for trial in self.finished}
        return {seed: value for seed, value in finals.items() if is_number(value)}

    def lost_seeds(self, metric: Metric) -> set[int]:
        """The seeds that diverged, or that finished with a value that is not finite."""
        ran = {trial.seed for trial in self.with_status("finished", "diverged")}
        return ran - self.values(metric).keys()

    def describe_lost(self, metric: Metric) -> str:
        """Say what became of the lost seeds, as "1 diverged"; empty if no seed was lost."""
        lost, diverged = len(self.lost_seeds(metric)), len(self.with_status("diverged"))
        counts = {"diverged": diverged, "not finite": lost - diverged}
        return ", ".join(f"{seeds} {cause}" for cause, seeds in counts.items() if seeds)

    @property
    def peak_memory(self) -> int | None:
        """The most bytes that a training step of any seed held, where that was recorded."""
        return max((trial.peak_memory for trial in self.trials if trial.peak_memory), default=None)

    def values_at(self, metric: Metric, step: int) -> list[float]:
        """The values at one evaluation, of every trial that got that far."""
        lines = (line for trial in self.trials for line in lines_of(trial, "eval"))
        values = (line.get(metric.key) for line in lines if line["step"] == step)
        return [value for value in values if is_number(value)]


@dataclass(frozen=True)
class Group:
    """Every arm at one value of the lists in [data], [model] and [train]."""

    arms: list[Arm]  # in the study's order
    against: str | None = None  # the label of the baseline, where that is not the first arm

    @cached_property
    def baseline(self) -> Arm:
        """The arm that the others are compared with."""
        return next(arm for arm in self.arms if self.against in (None, arm.label))

    @property
    def role(self) -> str:
        """What a text calls the baseline."""
        return "control" if self.against is None else "baseline"

    @cached_property
    def others(self) -> list[Arm]:
        return [arm for arm in self.arms if arm is not self.baseline]

    @property
    def condition(self) -> Json:
        return self.baseline.first.condition

    @property
    def name(self) -> Name:
        return name_of(self.condition)

    @property
    def title(self) -> str:
        """The values of the lists; empty for a study without any."""
        settings = write_settings(self.condition)
        if "corrupt_fraction" not in self.condition:
            return settings
        return f"{'Corrupted' if self.condition['corrupt_fraction'] else 'Clean'} data ({settings})"

    def difference(self, arm: Arm, metric: Metric, minus: Arm | None = None) -> Difference | None:
        """The arm minus the baseline, or minus another arm.

        Every interval of a report comes from here, so that all have the same correction.
        """
        other = minus or self.baseline
        return paired_difference(arm.values(metric), other.values(metric), len(self.others))

    def seeds_to_settle(self, arm: Arm, metric: Metric) -> int | None:
        difference = self.difference(arm, metric)
        return seeds_to_settle(difference, len(self.others)) if difference else None


@dataclass(frozen=True)
class Summary:
    """A study's trials, grouped for comparison, and the metrics that they are compared in."""

    study: StudyRecord
    against: str | None = None  # as in `Group`

    def compared_with(self, name: str) -> "Summary":
        """The same results against another baseline, named by its label or by its arm's table."""
        arms, name = self.groups[0].arms, composed(name)
        found = [arm for arm in arms if composed(arm.label) == name]
        found = found or [arm for arm in arms if composed(arm.first.arm) == name]
        if len(found) == 1:
            return replace(self, against=None if found[0] is arms[0] else found[0].label)
        problem = "has a list of values" if found else "is no arm of this study"
        choices = "".join(f"\n  {shlex.quote(printable(arm.label))}" for arm in found or arms)
        raise UserError(f'--against "{printable(name)}" {problem}; give one of:{choices}')

    @cached_property
    def groups(self) -> list[Group]:
        conditions = gather(self.study.trials, lambda trial: trial.condition)
        return [
            Group([Arm(seeds) for seeds in gather(trials, lambda trial: trial.label)], self.against)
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
        keys = {key for row in self._results for key in row} | {self.study.judge_by or ""}
        return task_of_results(keys, {trial.config.model.name for trial in self.study.trials})

    @cached_property
    def reported(self) -> list[Metric]:
        """The metrics that the summaries have a column for."""
        return [*self.task.reported(), *self.study.own_metrics]

    @cached_property
    def metrics(self) -> list[Metric]:
        """The metrics that have a value or were asked for; a regression has no top-1.

        That of `judge_by` leads, so that it stays in the first part of a wide table.
        """
        keys = {key for row in self._results for key, value in row.items() if is_number(value)}
        if not keys & {metric.key for metric in self.reported}:
            return self.reported
        keys |= {*self.study.metrics, self.study.judge_by or ""}
        shown = (metric for metric in self.reported if metric.key in keys)
        return sorted(shown, key=lambda metric: metric.key != self.study.judge_by)

    @cached_property
    def deciding(self) -> Metric:
        """The one metric that the verdict rests on."""
        chosen = (metric for metric in self.metrics if metric.key == self.study.judge_by)
        candidates = *chosen, *self.task.deciding, VAL_LOSS, TRAIN_LOSS, *self.metrics
        return next(metric for metric in candidates if metric in self.metrics)


def gather(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    """Group items by a key that need not be hashable, in order of first appearance."""
    groups: dict[str, list[Item]] = {}
    for item in items:
        groups.setdefault(repr(key(item)), []).append(item)
    return list(groups.values())


def is_number(value: object) -> TypeGuard[float]:
    """Whether a stored value is a finite number."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def caption(*parts: str) -> str:
    """Join the parts of a title that are not empty."""
    return " · ".join(filter(None, parts))


def name_of(settings: Json) -> Name:
    """Return the words that put these settings into a file's name."""
    return tuple(word for key, value in settings.items() for word in (key, write_value(value)))


def lines_of(trial: TrialRecord, kind: str) -> list[Json]:
    """Return a trial's "train", "eval" or "diagnostics" lines of metrics.jsonl."""
    return [line for line in trial.history if line.get("kind") == kind]
