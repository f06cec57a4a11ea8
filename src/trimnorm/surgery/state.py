"""What each norm layer of a model has been doing."""

from dataclasses import dataclass

from torch import nn

from trimnorm.layers.base import FilteredNorm


@dataclass(frozen=True)
class LayerStatus:
    name: str
    filtering: bool
    steps: int
    dropped: float
    collapsed: float
    backend: str | None


def status(model: nn.Module, *, reset: bool = False) -> list[LayerStatus]:
    records = []
    for name, layer in model.named_modules():
        if isinstance(layer, FilteredNorm):
            reading = layer._tally.read()
            filtering = layer.threshold is not None and reading.steps > 0
            records.append(LayerStatus(name, filtering, *reading))
            if reset:
                layer._tally.reset()
    return records
