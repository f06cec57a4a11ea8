"""What `print` shows of an inspection: the findings that call for action, on one screen."""

import textwrap
from itertools import zip_longest
from typing import get_args

from trimnorm.common.tables import printable, table_lines
from trimnorm.common.words import count, listed
from trimnorm.inspection.record import REASONS, Level, Record, fits_of, suspects_for, worst_verdict
from trimnorm.inspection.reporting.tables import suspects_table
from trimnorm.inspection.words import scope

MOST_LINES = 27  # which leaves the command three for the files that it wrote
_WIDTH = 96
_MOST_CODE_LINES = 3
_LEVELS = {"note": "note", "warn": "warning", "bad": "problem"}


def summarise(record: Record) -> str:
    """Write the summary, in at most `MOST_LINES` lines.

    The most severe findings come first, and are given in full while there is room. The others get
    their titles. The worst suspects fill the lines that are left.
    """
    findings = [each for each in record["findings"] if each["action"] and each["level"] != "good"]
    findings.sort(key=lambda each: get_args(Level).index(each["level"]), reverse=True)

    lines = _wrap(f"{textwrap.shorten(record['model'], 2 * _WIDTH)}: {scope(record)}", "")
    if not findings:
        checked = record["screening"]["judged"]
        lines += ["", "Nothing calls for action." + " No input is suspect." * bool(checked)]

    unscaled, scaled = [], []
    for (kind, format), fits in fits_of(record).items():
        if kind == "activations" and worst_verdict(fits, scaled=False) == "fits":
            unscaled.append(format)
        elif kind == "activations" and worst_verdict(fits, scaled=True) == "fits":
            scaled.append(format)
    fitting = [listed(unscaled, 4)] if unscaled else []
    fitting += [f"{listed(scaled, 4)} with a scale for each tensor"] if scaled else []
    ending = ["", *_wrap(f"The activations fit {'; '.join(fitting)}.", "")] if fitting else [""]
    ending.append("The page has every finding and layer: see save(), or the command's --out.")

    # One of each reason in turn, so that a short table has them all.
    by_reason = zip_longest(*(suspects_for(record, reason) for reason in REASONS))
    suspects = [each for row in by_reason for each in row if each is not None]
    least_table = min(len(suspects), len(REASONS)) + 3 if suspects else 0

    room = MOST_LINES - len(lines) - len(ending) - least_table - 2 * len(findings)
    for finding in findings:
        details = _wrap(finding["text"]) + _wrap(finding["action"])
        code = (finding["code"] or "").splitlines()
        if len(code) <= _MOST_CODE_LINES and all(len(line) < _WIDTH for line in code):
            details += [f"      {line}" for line in code]
        else:
            details.append("  The page has the code.")
        details = details if len(details) <= room else []
        room -= len(details)
        lines += ["", f"{_LEVELS[finding['level']]}: {finding['title']}", *details]

    if suspects:
        shown = suspects[: min(len(suspects), len(REASONS)) + max(room, 0)]
        shown.sort(key=lambda each: REASONS.index(each["reason"]))
        lines += ["", *table_lines(suspects_table(shown))]
        if more := len(suspects) - len(shown):
            lines.append(f"and {count(more, 'more suspect')}; save a .csv file to get them all")
    return "\n".join(printable(line, "?") for line in lines[: MOST_LINES - len(ending)] + ending)


def _wrap(text: str, indent: str = "  ") -> list[str]:
    """Break text into indented lines, but never within a name or a path."""
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
