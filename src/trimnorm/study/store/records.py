"""Read and write the records in a study's folder: study.json, and each trial's trial.json."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter, with_config

from trimnorm.common.files import write_file
from trimnorm.errors import UserError
from trimnorm.study.schema import DEFAULTS, Json, OwnMetric, Paper, Seed, TrialConfig
from trimnorm.study.store.folder import lock_folder
from trimnorm.study.store.history import NOT_METRICS, Numbers, read_history
from trimnorm.study.store.reading import FORMAT_VERSION, check_version, reading
from trimnorm.tasks.metrics import Metric

STUDY_FILE = "study.json"
TRIAL_FILE = "trial.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINT_FILE = "checkpoint.pt"
TRACEBACK_FILE = "traceback.txt"

# An interrupted trial is still "running".
Status = Literal["pending", "running", "finished", "diverged", "failed"]
DONE = ("finished", "diverged")
ENDED = (*DONE, "failed")

_MEND_STUDY = "mend it, or move it away and the next sweep writes it again"
_MEND_TRIAL = "mend it, or move it away and the next sweep goes on from the trial's checkpoint"


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Trial:
    """One run to make: an arm, at one value of every list, with one seed."""

    folder: str  # within the study's folder
    arm: str  # the name of the arm's table
    label: str  # the arm with the values of its own lists: "filtered threshold=2"
    varied: Annotated[Json, Field(alias="swept")]  # the values of the arm's own lists
    condition: Json  # the values of the lists in [data], [model] and [train]
    settings: Json  # the arm's keys, and the condition
    seed: Seed
    config: TrialConfig
    base: str = "."  # where the paths and modules in those tables are found
    metric_functions: dict[str, str] = field(default_factory=dict)  # of [metrics], by name
    judge_by: str | None = None  # only so that it can be checked before training
    # What decides the result beside the settings: digests of the data, the weights and the code.
    sources: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # that code: each path with its digest

    def to_json(self) -> Json:
        """Return the form in which it is stored. A record's history has a file of its own."""
        stored = {k: v for k, v in vars(self).items() if k not in ("varied", "history")}
        tables = {name: vars(table) for name, table in vars(self.config).items()}
        return stored | {"swept": self.varied, "config": tables}


@dataclass(frozen=True)
class TrialRecord(Trial):
    """A trial and what has come of it so far."""

    status: Status = "pending"
    backend: str | None = None
    weights_sha256: str | None = None
    metrics: Numbers = field(default_factory=dict)
    error: str | None = None
    steps: int = 0
    total_steps: int | None = None
    seconds: float = 0.0
    peak_memory: int | None = None  # in bytes; see `Trainer.measure_step`
    environment: Json = field(default_factory=dict)
    history: list[Json] = field(default_factory=list)  # the lines of metrics.jsonl


@dataclass(frozen=True)
class StudyRecord:
    """The latest sweep of a folder, with its trials by condition, then arm, then seed."""

    name: str
    description: str
    paper: Json | None
    trials: list[TrialRecord]
    metrics: dict[str, OwnMetric] = field(default_factory=dict)
    judge_by: str | None = None

    @property
    def own_metrics(self) -> list[Metric]:
        """The metrics of `[metrics]`, in the form that a report takes."""
        declared = self.metrics.items()
        return [Metric(name, name, metric.higher_is_better, own=True) for name, metric in declared]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class _StudyJson:
    name: str
    description: str
    paper: Paper | None
    defaults: dict[Literal["variance_floor"], float]
    trials: Annotated[list[Trial], Field(min_length=1)]
    metrics: dict[str, OwnMetric] = field(default_factory=dict)
    judge_by: str | None = None


_RECORD, _STUDY = TypeAdapter(TrialRecord), TypeAdapter(_StudyJson)


def load_study(folder: Path) -> StudyRecord:
    """Read a study's folder, finished or not. This is safe while trials are running."""
    if not (folder / STUDY_FILE).is_file():
        raise UserError(
            f"{folder} holds no {STUDY_FILE}; give the folder that `trimnorm sweep` wrote"
        )
    with reading(folder / STUDY_FILE, _MEND_STUDY):
        study = _STUDY.validate_python(_read_json(folder / STUDY_FILE))
    trials = [load_trial(folder, trial) for trial in study.trials]
    paper = asdict(study.paper) if study.paper else None
    return StudyRecord(study.name, study.description, paper, trials, study.metrics, study.judge_by)


def load_trial(study_folder: Path, trial: Trial) -> TrialRecord:
    """Return what has come of a planned trial, with its history. It need not have begun."""
    folder = study_folder / trial.folder
    # The plan wins over the trial's copy of it: labels change when a study gains a list.
    planned = {key.name: getattr(trial, key.name) for key in fields(Trial)}
    record = read_trial(folder) if (folder / TRIAL_FILE).exists() else TrialRecord(**planned)
    history = read_history(folder / METRICS_FILE)
    for line in history if record.status == "finished" else ():
        if line["kind"] == "eval" and (odd := line.keys() - record.metrics.keys() - {*NOT_METRICS}):
            raise UserError(
                f"{folder / METRICS_FILE} has {min(odd)!r} at step {line['step']}, which "
                f"{TRIAL_FILE} lacks; delete the wrong one of the two, and a sweep restores it"
            )
    # The record is written only when the trial starts and when it ends.
    steps = history[-1]["step"] if history and record.status not in DONE else record.steps
    return replace(record, **planned, steps=steps, history=history)


def read_trial(trial_folder: Path) -> TrialRecord:
    """Return a trial's record as the trial wrote it, without its history."""
    with reading(trial_folder / TRIAL_FILE, _MEND_TRIAL):
        return _RECORD.validate_python(_read_json(trial_folder / TRIAL_FILE))


def read_defaults(folder: Path) -> dict[str, float]:
    """Return the defaults that the study in this folder began with; today's, if it is new."""
    if (path := folder / STUDY_FILE).is_file():
        with reading(path, _MEND_STUDY):
            stored = _read_json(path)["defaults"]
            return {key: float(stored[key]) for key in DEFAULTS}
    from trimnorm.migrations.studies import defaults_of_trials

    return defaults_of_trials(folder) or DEFAULTS


def write_study(folder: Path, content: Json) -> bool:
    """Store a study's plan, and return whether it differs from the stored one."""
    path = folder / STUDY_FILE
    if path.exists():
        with reading(path, _MEND_STUDY):
            if _read_json(path) == content:
                return False
    _write_json(path, content)
    return True


def record_trial(folder: Path, record: TrialRecord) -> None:
    """Store a trial's record. The caller holds the lock of the trial's folder."""
    _write_json(folder / record.folder / TRIAL_FILE, record.to_json())


def record_failure(folder: Path, trial: Trial, message: str) -> None:
    """Record as failed a trial whose process died before it could do so itself."""
    with lock_folder(folder / trial.folder):
        record = load_trial(folder, trial)
        if record.status not in DONE:
            record_trial(folder, replace(record, status="failed", error=message))


def _read_json(path: Path) -> Json:
    stored = json.loads(path.read_bytes())
    check_version(stored["format_version"], path)
    if stored.pop("format_version") < FORMAT_VERSION:
        from trimnorm.migrations.studies import upgrade_record

        return upgrade_record(stored, path)
    return stored


def _write_json(path: Path, content: Json) -> None:
    write_file(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1) + "\n")
