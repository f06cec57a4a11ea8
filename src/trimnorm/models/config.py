"""The keys of a study's [model] table."""

from dataclasses import dataclass, field
from typing import Any, Literal

from trimnorm.common.user_code import is_reference

DEFAULT_WEIGHTS = "DEFAULT"
RANDOM_WEIGHTS = "none"
TIMM_PREFIX = "timm/"


@dataclass(frozen=True)
class ModelConfig:
    """What to train. docs/data.md describes each key."""

    name: str = "small-cnn"
    width: float = 1.0
    head: Literal["pool", "flatten"] | None = None
    weights: str | None = None
    backbone_weights: str | None = None
    loss: str | None = None
    args: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def start_weights(self) -> str | None:
        """The name or file to start from. A timm name with a tag names its weights too."""
        if self.weights is None and "." in self.name and not is_reference(self.name):
            return TIMM_PREFIX + self.name.removeprefix(TIMM_PREFIX)
        return None if self.weights == RANDOM_WEIGHTS else self.weights

    @property
    def start_backbone_weights(self) -> str | None:
        return None if self.backbone_weights == RANDOM_WEIGHTS else self.backbone_weights

    @property
    def pretrained(self) -> bool:
        """Whether its norms start with trained statistics, which each arm must calibrate."""
        return self.start_weights is not None or self.start_backbone_weights is not None
