"""Write a report's charts and tables as files for a paper."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from trimnorm.common.files import write_file
from trimnorm.common.names import slug
from trimnorm.common.words import count, listed
from trimnorm.errors import UserError
from trimnorm.report import printed
from trimnorm.report.latex import latex_table
from trimnorm.report.markdown import markdown_table
from trimnorm.study.reporting import verdict
from trimnorm.study.reporting.comparison import POWER
from trimnorm.study.reporting.contents import contents
from trimnorm.study.reporting.results import Name, Summary
from trimnorm.study.reporting.summary import file_name

# Each file names the run that wrote it and its own checksum, in a form that no format escapes.
_STAMP = "Exported by trimnorm from run {run}, checksum {checksum}"
_NO_CHECKSUM = "0" * 12
_LONGEST_STEM = 120  # bytes; a file system takes 255, and the baseline's name may follow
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
    "step-guard": "Counts over all seeds",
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


def write_export(summary: Summary, study_folder: Path, folder: Path) -> Exported:
    """Write the report's charts and tables into `folder`.

    A file is replaced only if it was exported from `study_folder`, and has not been edited since.
    If any other is in the way, nothing is written.
    """
    # Relative, so that a project can move; hashed, so that no path ends up in a paper.
    source = os.path.relpath(os.path.realpath(study_folder), os.path.realpath(folder))
    run = _checksum(os.fsencode(source))
    shown, stamp = contents(summary), _STAMP.format(run=run, checksum=_NO_CHECKSUM)

    all_charts = [chart for kind in shown.charts.values() for chart in kind]
    charts = [
        {f"{stem}.{form}": printed.printed(chart, form, stamp) for form in printed.FORMATS}
        for stem, chart in zip(_stems(each.name for each in all_charts), all_charts, strict=True)
    ]
    first, intervals = shown.groups[0], ""
    if len(summary.seeds) > 1:
        corrected = f", Bonferroni-corrected for {count(len(first.others), 'comparison')}"
        intervals = f", with 95% intervals{corrected if len(first.others) > 1 else ''}"
        intervals += "; bold is better or worse"
    named = [
        ((kind, *name), table) for kind, pairs in shown.tables.items() for name, table in pairs
    ]
    tables = []
    for stem, ((kind, *_), table) in zip(_stems(name for name, _ in named), named, strict=True):
        subject = _CAPTIONS[kind].format(baseline=f"“{first.baseline.label}”", intervals=intervals)
        sentences = f"{subject}.", table.title and f"{table.title}.", verdict.progress(summary)
        caption = " ".join(filter(None, sentences))
        tables.append(
            {
                f"{stem}.tex": f"% {stamp}\n{latex_table(table, [caption])}".encode(),
                f"{stem}.md": f"<!-- {stamp} -->\n{markdown_table(table, caption)}".encode(),
            }
        )
    files = {
        file_name(name, summary.against): content
        for forms in (*charts, *tables)
        for name, content in forms.items()
    }

    try:
        folder.mkdir(parents=True, exist_ok=True)
        present = [name for name in files if os.path.lexists(folder / name)]
        in_the_way = [name for name in present if not _is_own(folder / name, run)]
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UserError(
            f"cannot export to {folder}: {cause}; give --export a folder that can be written"
        ) from error
    if in_the_way:
        raise UserError(
            f"the export would replace {listed(in_the_way, 4)} in {folder}, which did not come "
            f"from {study_folder} or changed since; move what is in the way, or give --export "
            "another folder"
        )
    for name, content in files.items():
        signed = _STAMP.format(run=run, checksum=_checksum(content))
        write_file(folder / name, content.replace(stamp.encode(), signed.encode(), 1))

    ending = file_name(".", summary.against)  # as "-against-guard."
    outdated = [
        path.name
        for path in sorted(folder.iterdir())
        if path.name not in files
        and (ending in path.name if summary.against else "-against-" not in path.name)
        and _is_own(path, run)
    ]
    chart_names, table_names = (
        [[file_name(name, summary.against) for name in forms] for forms in kind]
        for kind in (charts, tables)
    )
    return Exported(folder, chart_names, table_names, shown.abridged, outdated)


def _checksum(content: bytes) -> str:
    # Git may change a text's line endings.
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[: len(_NO_CHECKSUM)]


def _is_own(path: Path, run: str) -> bool:
    """Whether an export of `run` wrote this file, and nobody has changed it since."""
    exportable = path.suffix[1:] in (*printed.FORMATS, "tex", "md")
    if not (exportable and path.is_file() and os.access(path, os.R_OK)):
        return False
    content = path.read_bytes()
    stamp = re.search(_STAMP.format(run=run, checksum="([0-9a-f]{12})").encode(), content)
    if stamp is None:
        return False
    unsigned = content[: stamp.start(1)] + _NO_CHECKSUM.encode() + content[stamp.end(1) :]
    return _checksum(unsigned) == stamp[1].decode()


def _stems(names: Iterable[Name]) -> Iterator[str]:
    """File stems that differ even where case is ignored: a second of one name ends in -2."""
    taken = set()
    for name in names:
        first = "-".join(map(slug, name)).encode()[:_LONGEST_STEM].decode(errors="ignore")
        stem, number = first, 1
        while stem.casefold() in taken:
            number += 1
            stem = f"{first}-{number}"
        taken.add(stem.casefold())
        yield stem
