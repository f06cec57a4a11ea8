"""What a trial has seen so far: the lines of metrics.jsonl, and what the next ones will average."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from trimnorm.study.store.folder import write_atomically, writing
from trimnorm.study.store.records import METRICS_FILE, Json
from trimnorm.surgery import status

GUARD_COUNTS = ("samples", "flagged", "too_large", "not_finite")
NOT_METRICS = ("kind", "step", "epoch", "filtered", "guarded")  # in an evaluation's line


@dataclass
class Journal:
    """Plain values, saved in the checkpoint: a resumed trial logs what an unbroken one does."""

    step: int = 0
    seconds: float = 0.0
    lines: list[Json] = field(default_factory=list)
    since_log: list[float] = field(default_factory=list)
    since_evaluation: list[float] = field(default_factory=list)
    overflows_in_a_row: int = 0
    diverged: bool = False
    backend: str | None = None
    dropped: dict[str, list[float]] = field(default_factory=dict)  # name: [Σ share, steps]
    guarded: dict[str, int] = field(default_factory=dict)  # counts of samples, by `GUARD_COUNTS`

    def add_losses(self, losses: list[float], *, patience: int, window: int) -> None:
        """More than `patience` losses in a row that are not finite mean divergence."""
        for loss in losses:
            self.overflows_in_a_row = 0 if math.isfinite(loss) else self.overflows_in_a_row + 1
            self.diverged |= self.overflows_in_a_row > patience
            if self.diverged or math.isfinite(loss):
                self.since_log.append(loss)
                self.since_evaluation.append(loss)
        del self.since_evaluation[:-window]

    def read_norms(self, model: nn.Module) -> None:
        """Take over the layers' counts, which a checkpoint would not hold."""
        layers = status(model, reset=True)
        for guard in layers.guards:
            for name in GUARD_COUNTS:
                self.guarded[name] = self.guarded.get(name, 0) + getattr(guard, name)
        for layer in layers:
            self.backend = layer.backend or self.backend
            if layer.filtering and layer.steps:
                shares, steps = self.dropped.get(layer.name, (0.0, 0))
                self.dropped[layer.name] = [
                    shares + layer.dropped * layer.steps,
                    steps + layer.steps,
                ]

    def take_counts(self) -> Json:
        """The tables of an evaluation's line: what the filters and the guard have caught."""
        dropped, guarded, self.dropped, self.guarded = self.dropped, self.guarded, {}, {}
        # Rounded, so that the moments at which checkpoints fell do not show in the last digits.
        filtered = {name: float(f"{total / steps:.6g}") for name, (total, steps) in dropped.items()}
        tables: Json = {"filtered": filtered, "guarded": guarded}
        return {name: table for name, table in tables.items() if table}

    def final_metrics(self) -> Json:
        last = next((line for line in reversed(self.lines) if line["kind"] == "eval"), {})
        return {key: value for key, value in last.items() if key not in NOT_METRICS}


def take_mean(losses: list[float]) -> float:
    """Empties the list."""
    mean = sum(losses) / len(losses) if losses else math.nan
    losses.clear()
    return mean


def make_line(kind: str, **values: object) -> Json:
    """JSON has no NaN, so whatever is not finite becomes null."""
    return {"kind": kind} | {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in values.items()
    }


def rewrite_lines(trial_folder: Path, lines: list[Json]) -> None:
    """Drop whatever an interrupted run logged after its last checkpoint."""
    write_atomically(trial_folder / METRICS_FILE, b"".join(map(_encode, lines)))


def append_line(trial_folder: Path, line: Json) -> None:
    path = trial_folder / METRICS_FILE
    with writing(path), path.open("ab") as file:
        file.write(_encode(line))


def _encode(line: Json) -> bytes:
    return f"{json.dumps(line)}\n".encode()
