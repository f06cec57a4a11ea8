"""What a metric is and how it is written, and the two that every task has."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass

from trimnorm.common.tables import MISSING


@dataclass(frozen=True)
class Metric:
    key: str
    name: str
    higher_is_better: bool
    percent: bool = False  # up to 100; any other metric may span orders of magnitude
    own: bool = False  # a user's, whose name stays as written

    @property
    def direction(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def title(self) -> str:
        capital = self.name[0].isascii() and not self.own
        name = self.name[0].upper() + self.name[1:] if capital else self.name
        return name + (" (%)" if self.percent else "")

    def write(self, value: float, sign: str = "") -> str:
        if self.percent and abs(value) < 1000:  # R² has no lower end
            spec = ".2f"
        else:
            spec = ".3f" if value == 0 or 0.001 <= abs(value) < 1000 else ".1e"
        return format(value, sign + spec).replace("-", "−")

    def write_mean(self, values: Collection[float]) -> str:
        """Mean ± standard deviation over seeds."""
        if not values:
            return MISSING
        mean = self.write(statistics.fmean(values))
        return f"{mean} ± {self.write(statistics.stdev(values))}" if len(values) > 1 else mean

    def write_interval(self, interval: tuple[float, float]) -> str:
        return " to ".join(self.write(end, "+") for end in interval)


TRAIN_LOSS = Metric("train_loss", "training loss", higher_is_better=False)
VAL_LOSS = Metric("val_loss", "validation loss", higher_is_better=False)
