"""A study's folder as plain records. Reading one needs no pydantic."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from trimnorm.errors import UserError
from trimnorm.study.schema import TABLES, TrialConfig

FORMAT_VERSION = 1

STUDY_FILE = "study.json"
TRIAL_FILE = "trial.json"
METRICS_FILE = "metrics.jsonl"
CHECKPOINT_FILE = "checkpoint.pt"

DONE = ("finished", "diverged")
ENDED = (*DONE, "failed")

Json = dict[str, Any]

_VARIED_KEY = "swept"  # what the files call `Trial.varied`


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

    def to_json(self) -> Json:
        tables = {name: vars(table) for name, table in vars(self.config).items()}
        values = vars(self) | {"config": tables}
        values.pop("history", None)  # it has a file of its own
        return {_VARIED_KEY if key == "varied" else key: values[key] for key in values}

    @staticmethod
    def from_json(stored: Json) -> "Trial":
        """A key of the config that is newer than the file takes its default."""
        tables = (table(**_known(table, stored["config"][name])) for name, table in TABLES.items())
        read = {"config": TrialConfig(*tables), "varied": stored[_VARIED_KEY]}
        return Trial(**_known(Trial, stored | read))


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
    history: list[Json] = field(default_factory=list)  # the lines of metrics.jsonl


@dataclass(frozen=True)
class StudyRecord:
    name: str
    description: str
    paper: Json | None
    trials: list[TrialRecord]  # by condition, then arm, then seed


def load_study(folder: Path) -> StudyRecord:
    """Read a study's folder, finished or not. Safe while trials are running."""
    if not (folder / STUDY_FILE).is_file():
        raise UserError(
            f"{folder} holds no {STUDY_FILE}; give the folder that `trimnorm sweep` wrote"
        )
    stored = read_versioned(folder / STUDY_FILE)
    trials = [load_trial(folder, Trial.from_json(trial)) for trial in stored["trials"]]
    return StudyRecord(stored["name"], stored["description"], stored["paper"], trials)


def load_trial(study_folder: Path, trial: Trial) -> TrialRecord:
    folder = study_folder / trial.folder
    outcome = read_versioned(folder / TRIAL_FILE) if (folder / TRIAL_FILE).exists() else {}
    # The plan wins over the trial's copy of it: labels change when a study gains a list.
    known = _known(TrialRecord, outcome) | _known(Trial, vars(trial))
    history = _read_history(folder / METRICS_FILE)
    # The record is written only when the trial starts and when it ends.
    if history and known.get("status") not in DONE:
        known["steps"] = history[-1]["step"]
    return TrialRecord(**known, history=history)


def read_versioned(path: Path) -> Json:
    try:
        stored = json.loads(path.read_bytes())
        check_version(stored["format_version"], path)
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or not trimnorm's ({error}); move it away") from error
    return stored


def check_version(version: int, path: Path | str) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format_version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade trimnorm"
        )


def _read_history(path: Path) -> list[Json]:
    if not path.exists():
        return []
    # What follows the last newline is a line still being written.
    *lines, _ = path.read_bytes().split(b"\n")
    try:
        history = [json.loads(line) for line in lines]
        if all(isinstance(line, dict) and {"kind", "step"} <= line.keys() for line in history):
            return history
    except ValueError:
        pass
    raise UserError(f"{path} is damaged; delete it, and the next sweep restores it")


def _known(record: type, stored: Json) -> Json:
    return {key.name: stored[key.name] for key in fields(record) if key.name in stored}
