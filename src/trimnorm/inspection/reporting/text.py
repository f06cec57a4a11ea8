"""An inspection as a few paragraphs of plain text."""

import textwrap

from trimnorm.common.tables import printable, table_lines
from trimnorm.inspection.record import REASONS, Record, layers_with_input, peaks_of, suspects_for
from trimnorm.inspection.reporting.tables import (
    outliers_table,
    peaks_table,
    suspects_table,
    verdicts_table,
)
from trimnorm.inspection.words import what_was_seen

_WIDTH = 96
_MOST_LAYERS = 8
_MOST_PEAKS = 5
_MOST_SUSPECTS = 25  # for each reason
_LEVELS = {"good": "ok", "note": "note", "warn": "warning", "bad": "problem"}


def summarise(record: Record) -> str:
    lines = [*_wrapped(f"{record['model']}: {what_was_seen(record)}", "")]
    for finding in record["findings"]:
        lines += ["", f"{_LEVELS[finding['level']]}: {finding['title']}"]
        lines += _wrapped(finding["text"]) + _wrapped(finding["action"])
        for line in (finding["code"] or "").splitlines():
            is_list = line.startswith("layers = ") and all(" " not in x for x in finding["layers"])
            lines += _wrapped(line, " " * 6) if is_list else [" " * 6 + line]
    lines += _worst_layers(record) + _peaks(record) + _verdicts(record) + _suspects(record)
    return "\n".join(printable(line, "?") for line in lines)


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _suspects(record: Record) -> list[str]:
    if not record.get("suspects"):
        return []
    shown = [each for reason in REASONS for each in suspects_for(record, reason)[:_MOST_SUSPECTS]]
    lines = ["", *table_lines(suspects_table(shown))]
    if more := len(record["suspects"]) - len(shown):
        lines.append(
            f'and {more:,} more; save("suspects.csv") or --out suspects.csv lists them all'
        )
    return lines


def _peaks(record: Record) -> list[str]:
    peaks = peaks_of(record)
    lines = table_lines(peaks_table(peaks[:_MOST_PEAKS]))
    if len(peaks) > _MOST_PEAKS:
        lines.append(f"and {len(peaks) - _MOST_PEAKS} more, with smaller ratios")
    return ["", *lines] if peaks else []


def _verdicts(record: Record) -> list[str]:
    table = verdicts_table(record)
    return ["", *table_lines(table)] if table.rows else []


def _worst_layers(record: Record) -> list[str]:
    layers = [layer for layer in layers_with_input(record) if layer["max_z"] is not None]
    layers.sort(key=lambda layer: layer["max_z"] or 0, reverse=True)
    lines = table_lines(outliers_table(layers[:_MOST_LAYERS]))
    if len(layers) > _MOST_LAYERS:
        lines.append(f"and {len(layers) - _MOST_LAYERS} more, with smaller |z|")
    return ["", *lines] if layers else []
