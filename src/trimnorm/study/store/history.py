"""Read and write metrics.jsonl, a trial's log. The models here define its three kinds of line."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from trimnorm.common.files import write_file
from trimnorm.study.schema import Json
from trimnorm.study.store.folder import writing
from trimnorm.study.store.reading import reading

Numbers = dict[str, float | None]  # null stands for whatever is not finite


class _Line(BaseModel, strict=True, extra="forbid"):
    step: int
    epoch: float


class _Train(_Line):
    kind: Literal["train"]
    loss: float | None
    lr: float | None = None


class _Eval(_Line, extra="allow"):
    __pydantic_extra__: Numbers  # the metrics
    kind: Literal["eval"]
    filtered: Numbers = {}
    guarded: dict[str, int] = {}
    step_guard: dict[str, int] = {}


class _Smoothness(BaseModel, strict=True):
    loss_range: float | None
    gradient_change: float | None
    curvature: float | None


class _Diagnostics(_Line):
    kind: Literal["diagnostics"]
    gamma: Numbers = {}
    activations: Numbers = {}
    gradients: Numbers = {}
    smoothness: _Smoothness | None = None


NOT_METRICS = tuple(_Eval.model_fields)  # the other keys of an evaluation's line
_LINE: TypeAdapter[_Line] = TypeAdapter(
    Annotated[_Train | _Eval | _Diagnostics, Field(discriminator="kind")]
)


def read_history(path: Path) -> list[Json]:
    """Return the lines of a log that may be absent, or still being written."""
    if not path.exists():
        return []
    remedy = "delete it, and the next sweep restores it"
    with reading(path, remedy):
        *texts, last = path.read_text(encoding="utf-8-sig").split("\n")
    # What follows the last newline is a line still being written, or an editor has saved it so.
    with suppress(ValueError):
        json.loads(last)
        texts.append(last)
    history = []
    for number, text in enumerate(texts, 1):
        if text.strip():
            with reading(path, remedy, f"line {number}: "):
                history.append(json.loads(text))
                _LINE.validate_python(history[-1])
    return history


def write_history(path: Path, lines: list[Json]) -> None:
    """Replace a log by these lines."""
    write_file(path, "".join(f"{json.dumps(line)}\n" for line in lines))


def append_line(path: Path, line: Json) -> None:
    """Add a line to a log. A line that is cut short is ignored by `read_history`."""
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(f"{json.dumps(line)}\n")
