"""The metrics that a report knows, and how each is written."""

import statistics
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trimnorm.report.page import MISSING


@dataclass(frozen=True)
class Metric:
    key: str
    name: str
    percent: bool  # percentages are better when higher, losses when lower

    @property
    def direction(self) -> int:
        return 1 if self.percent else -1

    @property
    def title(self) -> str:
        name = self.name[0].upper() + self.name[1:] if self.name[0].isascii() else self.name
        return name + (" (%)" if self.percent else "")

    def write(self, value: float, sign: str = "") -> str:
        if self.percent:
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


TRAIN_LOSS = Metric("train_loss", "training loss", percent=False)
VAL_LOSS = Metric("val_loss", "validation loss", percent=False)
TOP1 = Metric("top1", "top-1 accuracy", percent=True)
TOP5 = Metric("top5", "top-5 accuracy", percent=True)
BOX_AP = Metric("box_ap", "box AP", percent=True)
BOX_AP50 = Metric("box_ap50", "box AP50", percent=True)
MASK_AP = Metric("seg_ap", "mask AP", percent=True)
MASK_AP50 = Metric("seg_ap50", "mask AP50", percent=True)

CLASSIFICATION = (TRAIN_LOSS, VAL_LOSS, TOP1, TOP5)
DETECTION = (TRAIN_LOSS, VAL_LOSS, BOX_AP, BOX_AP50, MASK_AP, MASK_AP50)

# The verdict rests on the first of these that a study has. Fixing it beforehand keeps a report
# from picking whichever metric happens to look good.
DECIDING = (TOP1, MASK_AP, BOX_AP, VAL_LOSS, TRAIN_LOSS)


def write_value(value: Any) -> str:
    """A setting, as a study file spells it."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def write_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={write_value(value)}" for key, value in settings.items())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
