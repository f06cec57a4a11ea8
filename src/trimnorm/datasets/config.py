"""The keys of a study's [data] table."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trimnorm.errors import UserError

_RANGES = {
    "image_size": (8, 4096),
    "train_limit": (2, math.inf),
    "val_limit": (1, math.inf),
    "corrupt_fraction": (0, 1),
    "workers": (0, 256),
}


@dataclass(frozen=True)
class DataConfig:
    """What to train on. docs/data.md describes each key."""

    name: str | None = None
    path: str | None = None
    download: bool = False
    image_size: int | None = None
    train_limit: int | None = None
    val_limit: int | None = None
    augment: bool = True
    validate_on_train: bool = False
    corrupt_fraction: float = 0.0
    corrupt_kind: Literal["scaled", "unscaled", "sentinel", "nan"] = "scaled"
    corrupt_scale: float = 100.0
    workers: int | None = None
    args: dict[str, Any] = field(default_factory=dict, hash=False)

    def uncorrupted(self) -> "DataConfig":
        """Corruption happens batch by batch, so it changes nothing of what is loaded."""
        return replace(self, corrupt_fraction=0.0, corrupt_kind="scaled", corrupt_scale=1.0)


def check_ranges(config: DataConfig) -> None:
    for key, (low, high) in _RANGES.items():
        value = getattr(config, key)
        if value is not None and not low <= value <= high:
            expected = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise UserError(f"data.{key} must be {expected}, got {value}")
    if not math.isfinite(config.corrupt_scale):
        raise UserError(f"data.corrupt_scale must be finite, got {config.corrupt_scale}")
