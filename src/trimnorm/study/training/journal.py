"""A trial's progress: the lines of its log, and the losses and counts that the next will sum up."""

import math
from dataclasses import dataclass, field

from torch import nn

from trimnorm.study.schema import Json
from trimnorm.surgery import status

GUARD_COUNTS = ("samples", "flagged", "too_large", "not_finite")


@dataclass
class Journal:
    """Saved in the checkpoint, so that a resumed trial logs what an unbroken one does."""

    step: int = 0
    seconds: float = 0.0
    lines: list[Json] = field(default_factory=list)
    since_log: list[float] = field(default_factory=list)  # losses
    since_evaluation: list[float] = field(default_factory=list)
    overflows_in_a_row: int = 0
    diverged: bool = False
    backend: str | None = None
    peak_memory: int | None = None
    dropped: dict[str, list[float]] = field(default_factory=dict)  # layer: [Σ share, steps]
    guarded: dict[str, int] = field(default_factory=dict)  # samples, by `GUARD_COUNTS`
    step_guard: dict[str, int] = field(default_factory=dict)  # its totals at the last evaluation

    def add_losses(self, losses: list[float], *, patience: float, window: int) -> None:
        """Take in steps' losses.

        Args:
            losses: one for each step.
            patience: more losses than this in a row that are not finite mean divergence.
            window: the most losses that an evaluation's `train_loss` averages.
        """
        for loss in losses:
            self.overflows_in_a_row = 0 if math.isfinite(loss) else self.overflows_in_a_row + 1
            self.diverged |= self.overflows_in_a_row > patience
            if self.diverged or math.isfinite(loss):
                self.since_log.append(loss)
                self.since_evaluation.append(loss)
        del self.since_evaluation[:-window]

    def read_counts(self, model: nn.Module) -> None:
        """Take over what the norms and the sample guard have counted: no state dict holds that."""
        layers = status(model, reset=True)
        for guard in layers.guards:
            for name in GUARD_COUNTS:
                self.guarded[name] = self.guarded.get(name, 0) + getattr(guard, name)
        for layer in layers:
            self.backend = layer.backend or self.backend
            if layer.filtering and layer.steps:
                shares, steps = self.dropped.get(layer.name, (0.0, 0))
                shares += layer.dropped * layer.steps
                self.dropped[layer.name] = [shares, steps + layer.steps]

    def take_counts(self, step_guard: dict[str, int]) -> Json:
        """Return what the filters and the guards have caught since the last evaluation.

        Args:
            step_guard: that guard's totals since the first step, if there is one.
        """
        # Rounded, so that the moments at which checkpoints fell do not show in the last digits.
        filtered = {name: float(f"{total / n:.6g}") for name, (total, n) in self.dropped.items()}
        steps = {name: total - self.step_guard.get(name, 0) for name, total in step_guard.items()}
        tables = {"filtered": filtered, "guarded": self.guarded, "step_guard": steps}
        self.dropped, self.guarded, self.step_guard = {}, {}, step_guard
        return {name: table for name, table in tables.items() if table}


def take_mean(losses: list[float]) -> float:
    """Empty a list of losses, and return their mean."""
    mean = sum(losses) / len(losses) if losses else math.nan
    losses.clear()
    return mean
