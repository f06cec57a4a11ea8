"""What a metric is and how it is written, and the two that every task has."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass

from trimnorm.common.tables import MISSING


@dataclass(frozen=True)
class Metric:
    """A figure that trials record, with its key in their files and its name in a report."""

    key: str
    name: str
    higher_is_better: bool
    percent: bool = False  # up to 100; any other metric may span orders of magnitude
    own: bool = False  # a user's, whose name stays as written

    @property
    def direction(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def heading(self) -> str:
        capital = self.name[0].isascii() and not self.own
        return self.name[0].upper() + self.name[1:] if capital else self.name

    @property
    def title(self) -> str:
        return self.heading + " (%)" * self.percent

    def write(self, value: float, sign: str = "", beside: float = 0.0) -> str:
        """Format with no more decimals than the number `beside` it, unless that reads as zero."""
        size, scale = abs(value), max(abs(value), abs(beside))
        if self.percent and size < 1000:  # R² has no lower end
            spec = ".1g" if 1e-4 <= size < 0.005 else "z.2f"
        else:
            decimals = 1 if scale >= 1000 else 4 if self.own and scale < 1 else 3
            least = 10**-decimals * (0.5 if scale > size else 1)
            spec = f"z,.{decimals}f" if size == 0 or least <= size < 1e6 else ".1e"
        return format(value, sign + spec).replace("-", "−")

    def write_mean(self, values: Collection[float]) -> str:
        """Format the mean ± standard deviation over seeds."""
        if not values:
            return MISSING
        mean = statistics.fmean(values)
        if len(values) == 1:
            return self.write(mean)
        return f"{self.write(mean)} ± {self.write(statistics.stdev(values), beside=mean)}"

    def write_interval(self, interval: tuple[float, float]) -> str:
        return " to ".join(self.write(end, "+", max(interval, key=abs)) for end in interval)


TRAIN_LOSS = Metric("train_loss", "training loss", higher_is_better=False)
VAL_LOSS = Metric("val_loss", "validation loss", higher_is_better=False)
