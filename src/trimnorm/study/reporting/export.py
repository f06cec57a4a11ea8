"""Write a report's charts and tables as files for a paper."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from trimnorm.common.names import slug
from trimnorm.common.tables import Table
from trimnorm.common.words import count, listed
from trimnorm.errors import UserError
from trimnorm.report import printed
from trimnorm.report.latex import latex_table
from trimnorm.report.markdown import markdown_table
from trimnorm.study.reporting import verdict
from trimnorm.study.reporting.comparison import POWER
from trimnorm.study.reporting.contents import Contents, contents
from trimnorm.study.reporting.results import Name, Summary
from trimnorm.study.reporting.summary import file_name
from trimnorm.study.store.folder import write_atomically

_LONGEST_STEM = 120  # bytes; a file system takes 255, and the baseline's name may follow
_TABLE_FORMATS = ("tex", "md")
_MEANS = "mean ± standard deviation over the seeds that finished"
_CAPTIONS = {
    "side-by-side": f"Each setting's {_MEANS}; better and worse are against {{baseline}}",
    "differences": "Each arm minus {baseline}, paired by seed{intervals}",
    "seeds": f"Seeds in all for an {POWER:.0%} chance to settle each difference from {{baseline}}",
    "predicted": "The signal-to-noise ratio predicted for each arm's format, and its result",
    "rankings": "Arms from best to worst; ≈ marks one that the seeds can't separate from the first",
    "final": f"Final figures: {_MEANS}",
    "evaluations": "Mean ± standard deviation over seeds, at each evaluation",
    "paper": "Our figures beside the paper's",
    "paper-rankings": "Our order of the arms beside the paper's",
    "guard": "Shares of the training samples",
    "filtered": "The share of each layer's input that was left out of its statistics",
    "settings": "The settings that applied",
    "troubled": "Trials that diverged or failed",
    "trials": "Every trial",
}


@dataclass(frozen=True)
class Exported:
    """The names of the files written, a list for each chart and table."""

    folder: Path
    charts: list[list[str]]
    tables: list[list[str]]
    abridged: bool
    outdated: list[str]  # from an earlier export, and no part of this one


def write_export(summary: Summary, folder: Path) -> Exported:
    """Replaces only what an export of this study wrote, and stops first at any other file."""
    shown, mark = contents(summary), _mark(summary)
    charts = [chart for kind in shown.charts.values() for chart in kind]
    tables = list(_captioned(summary, shown))
    files: dict[str, Callable[[], bytes]] = {}

    def add(stem: str, writers: dict[str, Callable[[], bytes]]) -> list[str]:
        named = {file_name(summary, f"{stem}.{suffix}"): write for suffix, write in writers.items()}
        files.update(named)
        return list(named)

    chart_files = [
        add(stem, {form: partial(printed.printed, chart, form, mark) for form in printed.FORMATS})
        for stem, chart in zip(_stems(chart.name for chart in charts), charts, strict=True)
    ]
    table_files = [
        add(
            stem,
            {form: partial(_table_file, table, form, caption, mark) for form in _TABLE_FORMATS},
        )
        for stem, (_, table, caption) in zip(
            _stems(name for name, *_ in tables), tables, strict=True
        )
    ]
    _prepare(folder, list(files), mark)
    for name, write in files.items():
        write_atomically(folder / name, write())
    outdated = [
        path.name
        for path in sorted(folder.iterdir())
        if path.name not in files and _has_baseline(summary, path) and _is_marked(path, mark)
    ]
    return Exported(folder, chart_files, table_files, shown.abridged, outdated)


def _has_baseline(summary: Summary, path: Path) -> bool:
    if summary.against is None:
        return "-against-" not in path.name
    return path.name.endswith(file_name(summary, path.suffix))


def _is_marked(path: Path, mark: str) -> bool:
    exportable = path.suffix[1:] in (*printed.FORMATS, *_TABLE_FORMATS) and path.is_file()
    return exportable and os.access(path, os.R_OK) and mark.encode() in path.read_bytes()


def _captioned(summary: Summary, shown: Contents) -> Iterator[tuple[Name, Table, str]]:
    first, intervals = shown.groups[0], ""
    if len(summary.seeds) > 1:
        corrected = f", Bonferroni-corrected for {count(len(first.others), 'comparison')}"
        intervals = f", with 95% intervals{corrected * (len(first.others) > 1)}"
        intervals += "; bold is better or worse"
    for kind, named in shown.tables.items():
        told = _CAPTIONS[kind].format(baseline=f"“{first.baseline.label}”", intervals=intervals)
        for name, table in named:
            sentences = f"{told}.", f"{table.title}." * bool(table.title), verdict.progress(summary)
            yield (kind, *name), table, " ".join(filter(None, sentences))


def _table_file(table: Table, suffix: str, caption: str, mark: str) -> bytes:
    if suffix == "tex":
        return f"% {mark}\n{latex_table(table, [caption])}".encode()
    return f"<!-- {mark} -->\n{markdown_table(table, caption)}".encode()


def _stems(names: Iterable[Name]) -> Iterator[str]:
    """Distinct, also on a file system that ignores case: a second of one name ends in -2."""
    taken = set()
    for name in names:
        first = "-".join(map(slug, name)).encode()[:_LONGEST_STEM].decode(errors="ignore")
        stem, number = first, 1
        while stem.casefold() in taken:
            number += 1
            stem = f"{first}-{number}"
        taken.add(stem.casefold())
        yield stem


def _mark(summary: Summary) -> str:
    """By which a later export knows its own files. No format of them needs any of it escaped."""
    study = quote(slug(summary.study.name))
    return f"Exported by trimnorm from {study}, and replaced by its next export"


def _prepare(folder: Path, names: list[str], mark: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        paths = (folder / name for name in names if os.path.lexists(folder / name))
        others = [path.name for path in paths if not _is_marked(path, mark)]
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"cannot export to {folder}: {cause}; give --export a folder that can be written"
        ) from error
    if others:
        raise UserError(
            f"the export would replace {listed(others, 4)} in {folder}, which no export of this "
            "study wrote; move what is in the way, or give --export another folder"
        )
