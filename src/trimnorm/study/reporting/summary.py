"""Write what a study's folder shows of its results: summary.json, summary.csv and report.html."""

import html
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trimnorm.common.files import write_file
from trimnorm.common.names import slug
from trimnorm.common.spreadsheet import csv_text
from trimnorm.errors import UserError
from trimnorm.study.reporting.page import render_report
from trimnorm.study.reporting.results import Summary, is_number
from trimnorm.study.reporting.verdict import judge, seeds_wanted
from trimnorm.study.schema import Json
from trimnorm.study.store.folder import lock_folder
from trimnorm.study.store.records import ENDED, load_study

FORMAT_VERSION = 1

JSON_FILE = "summary.json"
CSV_FILE = "summary.csv"
REPORT_FILE = "report.html"


def refresh(folder: Path, against: str | None = None) -> Summary:
    """Do `write_outputs` under the study's lock, and so safely beside a running sweep."""
    load_study(folder)  # refuse a wrong folder before putting a lock file in it
    with lock_folder(folder):
        return write_outputs(folder, against)


def write_outputs(folder: Path, against: str | None = None) -> Summary:
    """Rebuild all of the folder's reports from one reading of its trials, so that they agree.

    An earlier comparison with another baseline is rebuilt too, or removed if that arm is gone.

    Args:
        folder: a study's folder, finished or not. The caller holds its lock.
        against: the name or label of a baseline to add a comparison with.

    Returns:
        The results against that baseline, or else against the first arm.
    """
    summary = Summary(load_study(folder))
    asked = summary if against is None else summary.compared_with(against)
    earlier = _earlier_comparisons(folder)
    kept = [arm.label for arm in summary.groups[0].others if arm.label in earlier.values()]
    texts = {CSV_FILE: as_csv(summary)}
    # The one that was asked for comes last, in case two labels make the same file name.
    for baseline in [None, *(label for label in kept if label != asked.against), asked.against]:
        shown = replace(summary, against=baseline)
        if baseline is not None or JSON_FILE not in texts:
            stored = json.dumps(as_json(shown), indent=2, ensure_ascii=False, allow_nan=False)
            texts[file_name(JSON_FILE, baseline)] = f"{stored}\n"
            texts[file_name(REPORT_FILE, baseline)] = render_report(shown)
    for name in earlier.keys() - texts.keys():
        try:
            (folder / name).unlink()
        except OSError as error:
            raise UserError(
                f"cannot remove the outdated {folder / name}: {error.strerror}"
            ) from error
    for name, text in texts.items():
        write_file(folder / name, text)
    return asked


def file_name(name: str, against: str | None) -> str:
    """Return a file's name for the comparison with the baseline `against`, if there is one."""
    if against is None:
        return name
    stem, _, suffix = name.rpartition(".")
    baseline = slug(against).encode()[:96].decode(errors="ignore")  # 255 bytes in all
    return f"{stem}-against-{baseline}.{suffix}"


def _earlier_comparisons(folder: Path) -> dict[str, str]:
    """The baseline of each -against- file. One that a user has renamed or written is not listed."""
    found = {}
    for path in *folder.glob("summary-against-*.json"), *folder.glob("report-against-*.html"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            text = path.read_text("utf-8")
            if path.suffix == ".json":
                label = json.loads(text)["baseline"]
            else:
                label = html.unescape(re.findall("is compared with <b>(.*?)</b>", text, re.S)[0])
            if path.name in (file_name(JSON_FILE, label), file_name(REPORT_FILE, label)):
                found[path.name] = label
    return found


def as_json(summary: Summary) -> Json:
    """Return summary.json's content. It has no time or path, so equal results give equal files."""
    comparisons = []
    for group in summary.groups:
        for arm in group.others:
            differences: Json = dict.fromkeys(metric.key for metric in summary.metrics)
            for metric in summary.metrics:
                if difference := group.difference(arm, metric):
                    is_open = seeds_wanted(group, arm, metric)
                    seeds = group.seeds_to_settle(arm, metric) if is_open else None
                    differences[metric.key] = vars(difference) | {"seeds_to_settle": seeds}
            comparisons.append(
                {
                    "arm": arm.first.arm,
                    "settings": arm.first.settings,
                    "metric": summary.deciding.key,
                    "verdict": judge(group, arm, summary.deciding).name.lower(),
                    "differences": differences,
                }
            )
    return {
        "format_version": FORMAT_VERSION,
        "name": summary.study.name,
        "trials": _ended_trials(summary),
        "unfinished": sum(trial.status not in ENDED for trial in summary.study.trials),
        "baseline": summary.groups[0].baseline.label,
        "comparisons": comparisons,
    }


def as_csv(summary: Summary) -> str:
    """Return the trials of summary.json, one a row, with a column for each setting and metric."""
    settings = dict.fromkeys(key for trial in summary.study.trials for key in trial.settings)
    columns = ["arm", *settings, "seed", "status", *(metric.key for metric in summary.reported)]
    columns += ["backend", "weights_sha256", "folder", "error", "peak_memory"]
    rows = (trial | trial["settings"] | trial["metrics"] for trial in _ended_trials(summary))
    return csv_text(list(dict.fromkeys(columns)), rows)


def _ended_trials(summary: Summary) -> list[Json]:
    return [
        {
            "arm": trial.arm,
            "settings": trial.settings,
            "seed": trial.seed,
            "status": trial.status,
            "backend": trial.backend,
            "weights_sha256": trial.weights_sha256,
            "metrics": {
                metric.key: value if is_number(value := trial.metrics.get(metric.key)) else None
                for metric in summary.reported
            },
            "peak_memory": trial.peak_memory,
            "folder": trial.folder,
            "error": trial.error,
        }
        for trial in summary.study.trials
        if trial.status in ENDED
    ]
