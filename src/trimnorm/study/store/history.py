"""Reads metrics.jsonl. The records here say what the reports need of each kind of line."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trimnorm.study.store.checking import blaming, build, check_numbers

Numbers = dict[str, float | None]  # null stands for whatever is not finite


@dataclass
class _Line:
    kind: str
    step: int
    epoch: float


@dataclass
class _Train(_Line):
    loss: float | None


@dataclass
class _Eval(_Line):
    """The task's metrics stand beside these."""

    filtered: Numbers = field(default_factory=dict)
    guarded: dict[str, int] = field(default_factory=dict)


@dataclass
class _Smoothness:
    loss_range: float | None
    gradient_change: float | None
    curvature: float | None


@dataclass
class _Diagnostics(_Line):
    gamma: Numbers = field(default_factory=dict)
    activations: Numbers = field(default_factory=dict)
    gradients: Numbers = field(default_factory=dict)
    smoothness: _Smoothness = field(default_factory=lambda: _Smoothness(None, None, None))


_KINDS = {"train": _Train, "eval": _Eval, "diagnostics": _Diagnostics}


def read_history(path: Path, own_metrics: Collection[str] = ()) -> list[dict[str, Any]]:
    if not path.exists():
        return []
    remedy = "delete it, and the next sweep restores it"
    with blaming(path, remedy):
        *texts, last = path.read_text(encoding="utf-8-sig").split("\n")
    # What follows the last newline is a line still being written, or an editor has saved it so.
    with suppress(ValueError):
        json.loads(last)
        texts.append(last)
    history = []
    for number, text in enumerate(texts, 1):
        if text.strip():
            with blaming(path, remedy, f"line {number}: "):
                history.append(_read_line(text, own_metrics))
    return history


def _read_line(text: str, own_metrics: Collection[str]) -> dict[str, Any]:
    line = json.loads(text)
    if build(_Line, line).kind not in _KINDS:
        raise ValueError(f"its kind must be {' or '.join(_KINDS)}")
    # A user's metric named "filter" is no misspelling of "filtered".
    own = own_metrics if line["kind"] == "eval" else ()
    known = vars(build(_KINDS[line["kind"]], {k: v for k, v in line.items() if k not in own}))
    if line["kind"] == "eval":
        check_numbers({key: value for key, value in line.items() if key not in known})
    return line
