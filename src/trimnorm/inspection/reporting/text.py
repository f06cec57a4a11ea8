"""An inspection as a few paragraphs of plain text."""

import textwrap

from trimnorm.inspection.reporting.words import Record, largest, layer_name, percent, scope

_WIDTH = 96
_MOST_LAYERS = 8
_MARKS = {"good": "ok", "note": "note", "warn": "warning", "bad": "problem"}


def summarise(record: Record) -> str:
    lines = [*_wrapped(f"{record['model']}: {scope(record)}", "")]
    for finding in record["findings"]:
        lines += ["", f"{_MARKS[finding['level']]}: {finding['title']}", *_wrapped(finding["text"])]
        lines += _wrapped(finding["action"])
        for line in (finding["code"] or "").splitlines():
            is_list = line.startswith("layers = ") and all(" " not in x for x in finding["layers"])
            lines += _wrapped(line, " " * 6) if is_list else [" " * 6 + line]
    lines += _worst_layers(record)
    # Names come from users' files, and must not steer the terminal.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _worst_layers(record: Record) -> list[str]:
    layers = [layer for layer in record["layers"] if layer["max_z"] is not None]
    layers.sort(key=lambda layer: -layer["max_z"])
    rows = [["layer's input", "largest |z|", "outliers", "top kurtosis", "verdict"]]
    for layer in layers[:_MOST_LAYERS]:
        kurtosis = largest(layer["kurtosis"])
        rows.append(
            [
                layer_name(layer["name"]),
                f"{layer['max_z']:.1f}",
                percent(layer["tail_fraction"]),
                "–" if kurtosis is None else f"{kurtosis:.1f}",
                layer["verdict"],
            ]
        )
    width = max(len(row[0]) for row in rows)
    lines = [name.ljust(width) + "".join(x.rjust(14) for x in rest) for name, *rest in rows]
    if len(layers) > _MOST_LAYERS:
        lines.append(f"and {len(layers) - _MOST_LAYERS} more, with smaller |z|")
    return ["", *lines] if layers else []
