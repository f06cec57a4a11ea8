"""One thing that the user should know."""

from dataclasses import dataclass, field
from typing import Any, Literal

Record = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    kind: str
    level: Literal["good", "note", "warn", "bad"]
    title: str
    text: str
    action: str
    layers: list[str] = field(default_factory=list)
    code: str | None = None
