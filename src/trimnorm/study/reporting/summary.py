"""Write what a study's folder shows of its results: summary.json, summary.csv and report.html."""

import json
from pathlib import Path

from trimnorm.common.names import slug
from trimnorm.common.spreadsheet import csv_text
from trimnorm.study.reporting.page import render_report
from trimnorm.study.reporting.results import Arm, Group, Summary, is_number
from trimnorm.study.reporting.verdict import judge, seeds_wanted
from trimnorm.study.store.folder import study_lock, write_atomically
from trimnorm.study.store.records import ENDED, Json, TrialRecord, load_study
from trimnorm.tasks.metrics import Metric

FORMAT_VERSION = 1

JSON_FILE = "summary.json"
CSV_FILE = "summary.csv"
REPORT_FILE = "report.html"


def refresh(folder: Path, against: str | None = None) -> Summary:
    """`write_outputs`, safely beside a running sweep."""
    load_study(folder)  # refuse a wrong folder before putting a lock file in it
    with study_lock(folder):
        return write_outputs(folder, against)


def write_outputs(folder: Path, against: str | None = None) -> Summary:
    """Rebuild the files from the trials' own records. The study need not be finished."""
    summary = Summary(load_study(folder))
    if against is not None:
        summary = summary.compared_with(against)
    stored = json.dumps(as_json(summary), indent=2, ensure_ascii=False, allow_nan=False)
    _write_text(folder / file_name(summary, JSON_FILE), f"{stored}\n")
    _write_text(folder / CSV_FILE, as_csv(summary))
    _write_text(folder / file_name(summary, REPORT_FILE), render_report(summary))
    return summary


def file_name(summary: Summary, name: str) -> str:
    """A comparison with another baseline never takes the place of that with the control."""
    if summary.against is None:
        return name
    stem, _, suffix = name.rpartition(".")
    baseline = slug(summary.against).encode()[:96].decode(errors="ignore")  # 255 bytes in all
    return f"{stem}-against-{baseline}.{suffix}"


def as_json(summary: Summary) -> Json:
    """Holds no time or path of the machine, so that equal results give equal files."""
    trials = summary.study.trials
    return {
        "format_version": FORMAT_VERSION,
        "name": summary.study.name,
        "trials": [_trial(summary, trial) for trial in trials if trial.status in ENDED],
        "unfinished": sum(trial.status not in ENDED for trial in trials),
        "baseline": summary.groups[0].baseline.label,
        "comparisons": [
            _comparison(summary, group, arm) for group in summary.groups for arm in group.others
        ],
    }


def as_csv(summary: Summary) -> str:
    """The trials of summary.json, one a row, with a column for each setting and metric."""
    trials = [_trial(summary, trial) for trial in summary.study.trials if trial.status in ENDED]
    settings = dict.fromkeys(key for trial in summary.study.trials for key in trial.settings)
    metrics = [metric.key for metric in summary.reported]
    columns = ["arm", *settings, "seed", "status", *metrics]
    columns += ["backend", "weights_sha256", "folder", "error"]
    return csv_text(columns, (trial["settings"] | trial["metrics"] | trial for trial in trials))


def _write_text(path: Path, text: str) -> None:
    # A trial's error may quote a file name that is not valid Unicode.
    write_atomically(path, text.encode(errors="backslashreplace"))


def _trial(summary: Summary, trial: TrialRecord) -> Json:
    values = {metric.key: trial.metrics.get(metric.key) for metric in summary.reported}
    return {
        "arm": trial.arm,
        "settings": trial.settings,
        "seed": trial.seed,
        "status": trial.status,
        "backend": trial.backend,
        "weights_sha256": trial.weights_sha256,
        "metrics": {key: value if is_number(value) else None for key, value in values.items()},
        "folder": trial.folder,
        "error": trial.error,
    }


def _comparison(summary: Summary, group: Group, arm: Arm) -> Json:
    return {
        "arm": arm.first.arm,
        "settings": arm.first.settings,
        "metric": summary.deciding.key,
        "verdict": judge(group, arm, summary.deciding).name.lower(),
        "differences": {metric.key: _difference(group, arm, metric) for metric in summary.metrics},
    }


def _difference(group: Group, arm: Arm, metric: Metric) -> Json | None:
    if (difference := group.difference(arm, metric)) is None:
        return None
    seeds = group.seeds_to_settle(arm, metric) if seeds_wanted(group, arm, metric) else None
    return vars(difference) | {"seeds_to_settle": seeds}
