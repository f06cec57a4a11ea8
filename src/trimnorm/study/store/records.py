"""A study's folder as plain records. Reading one needs no pydantic."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from trimnorm.errors import UserError
from trimnorm.study.schema import OwnMetric, Paper, TrialConfig
from trimnorm.study.store.checking import blaming, build, check_numbers, misspelling
from trimnorm.study.store.history import read_history
from trimnorm.tasks.metrics import Metric

FORMAT_VERSION = 1

STUDY_FILE = "study.json"
TRIAL_FILE = "trial.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINT_FILE = "checkpoint.pt"

DONE = ("finished", "diverged")
ENDED = (*DONE, "failed")

Json = dict[str, Any]

_VARIED_KEY = "swept"  # what the files call `Trial.varied`

_MEND_STUDY = "mend it, or move it away and the next sweep writes it again"
_MEND_TRIAL = "mend it, or move it away and the next sweep goes on from the trial's checkpoint"


@dataclass(frozen=True)
class Trial:
    """One run to make: an arm, at one value of every list, with one seed."""

    folder: str  # within the study's folder; ends in a hash of all that decides the result
    arm: str  # the name of the arm's table
    label: str  # the arm with the values of its own lists: "filtered threshold=2"
    varied: Json  # the values of the arm's own lists
    condition: Json  # the values of the lists in [data], [model] and [train]
    settings: Json  # the arm's keys, and the condition
    seed: int
    config: TrialConfig
    base: str = "."  # where the paths and modules in those tables are found
    metric_functions: dict[str, str] = field(default_factory=dict)  # of [metrics], by name
    judge_by: str | None = None  # only so that it can be checked before training

    def to_json(self) -> Json:
        tables = {name: vars(table) for name, table in vars(self.config).items()}
        values = vars(self) | {"config": tables}
        values.pop("history", None)  # it has a file of its own
        return {_VARIED_KEY if key == "varied" else key: values[key] for key in values}

    @staticmethod
    def from_json(stored: Json) -> "Trial":
        """A key of the config that is newer than the file takes its default."""
        return build(Trial, stored | {"varied": stored[_VARIED_KEY]})


@dataclass(frozen=True)
class TrialRecord(Trial):
    """A trial and what has come of it so far."""

    status: str = "pending"  # or "running" (also: interrupted), "finished", "diverged", "failed"
    backend: str | None = None
    weights_sha256: str | None = None
    metrics: Json = field(default_factory=dict)
    error: str | None = None
    steps: int = 0
    total_steps: int | None = None
    seconds: float = 0.0
    environment: Json = field(default_factory=dict)
    imports: dict[str, str] = field(default_factory=dict)  # the digests of the user's modules
    history: list[Json] = field(default_factory=list)  # the lines of metrics.jsonl


@dataclass(frozen=True)
class StudyRecord:
    name: str
    description: str
    paper: Json | None
    trials: list[TrialRecord]  # by condition, then arm, then seed
    metrics: dict[str, OwnMetric] = field(default_factory=dict)
    judge_by: str | None = None

    @property
    def own_metrics(self) -> list[Metric]:
        declared = self.metrics.items()
        return [Metric(name, name, metric.higher_is_better, own=True) for name, metric in declared]


def load_study(folder: Path) -> StudyRecord:
    """Read a study's folder, finished or not. Safe while trials are running."""
    if not (folder / STUDY_FILE).is_file():
        raise UserError(
            f"{folder} holds no {STUDY_FILE}; give the folder that `trimnorm sweep` wrote"
        )
    stored = read_versioned(folder / STUDY_FILE)
    with blaming(folder / STUDY_FILE, _MEND_STUDY):
        plan = [Trial.from_json(trial) for trial in stored["trials"]]
        if not plan:
            raise ValueError("it has no trials")
        study = build(StudyRecord, stored | {"trials": []})
        paper = study.paper and asdict(build(Paper, study.paper))
    return replace(study, paper=paper, trials=[load_trial(folder, trial) for trial in plan])


def load_trial(study_folder: Path, trial: Trial) -> TrialRecord:
    folder = study_folder / trial.folder
    # The plan wins over the trial's copy of it: labels change when a study gains a list.
    planned = {key.name: getattr(trial, key.name) for key in fields(Trial)}
    record = read_trial(folder) if (folder / TRIAL_FILE).exists() else TrialRecord(**planned)
    history = read_history(folder / METRICS_FILE, trial.metric_functions)
    if record.status == "finished":
        _check_agreement(folder, record.metrics, history)
    # The record is written only when the trial starts and when it ends.
    steps = history[-1]["step"] if history and record.status not in DONE else record.steps
    return replace(record, **planned, steps=steps, history=history)


def read_trial(trial_folder: Path) -> TrialRecord:
    """As the trial itself wrote it, without its history."""
    stored = read_versioned(trial_folder / TRIAL_FILE)
    with blaming(trial_folder / TRIAL_FILE, _MEND_TRIAL):
        record = build(TrialRecord, stored | {"varied": stored[_VARIED_KEY]})
        if stored["status"] not in ("pending", "running", *ENDED):
            raise ValueError(f"status cannot be {record.status!r:.40}")
        check_numbers(record.metrics)
    return record


def read_versioned(path: Path) -> Json:
    with blaming(path, _MEND_STUDY if path.name == STUDY_FILE else _MEND_TRIAL):
        stored = json.loads(path.read_bytes())
        check_version(stored["format_version"], path)
    return stored


def check_version(version: int, path: Path | str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade trimnorm"
        )


def _check_agreement(folder: Path, metrics: Json, history: list[Json]) -> None:
    """A metric that is misspelt in either file would pass for one that was not measured.

    One may be absent, though, from the lines that an earlier release wrote.
    """
    for line in (line for line in history if line["kind"] == "eval"):
        for key in sorted(metrics.keys() - line.keys()):
            if other := misspelling(key, line.keys() - metrics.keys()):
                raise UserError(
                    f"{folder / METRICS_FILE} has {other!r} at step {line['step']}, where "
                    f"{TRIAL_FILE} has {key!r}; delete the wrong one, and a sweep restores it"
                )
