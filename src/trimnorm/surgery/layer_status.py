"""Report what each norm layer and each sample guard of a model has been doing."""

from dataclasses import dataclass

from torch import nn

from trimnorm.common.tables import Cell, Table, numeric, table_lines
from trimnorm.guards.status import GuardStatus, guard_statuses
from trimnorm.layers.base import FilteredNorm
from trimnorm.layers.norm_types import norm_type
from trimnorm.surgery.folding import has_statistics
from trimnorm.surgery.selection import named_norms


@dataclass(frozen=True)
class LayerStatus:
    """What one norm layer has done since its conversion or the last reset.

    Attributes:
        name: Its name in `named_modules()`.
        filtering: Whether it has a threshold, and has used a batch's statistics.
        steps: The number of calls that used the batch's statistics.
        dropped: The mean share of values left out of them. A Gaussian gives 0.006% by default.
        collapsed: The share of steps in which the variance used was under 1% of the unfiltered
            one, in the worst channel. The default `variance_floor` prevents that.
        backend: The kernels that ran, such as "numba" or "triton"; None before the first step.
        note: Why the layer is not filtering, or what to try.
    """

    name: str
    filtering: bool = False
    steps: int = 0
    dropped: float = 0.0
    collapsed: float = 0.0
    backend: str | None = None
    note: str = ""


class Status(list[LayerStatus]):
    """The result of `status`: a list with a record for each norm, which prints as a table.

    Attributes:
        guards: A record for each `SampleGuard` in the model.
    """

    guards: tuple[GuardStatus, ...] = ()

    def __repr__(self) -> str:
        lines = ["The model has no batch norm or group norm."]
        if self:
            figures = map(numeric, ("steps", "dropped", "collapsed"))
            headings = [Cell("layer"), Cell("filtering"), *figures, Cell("backend"), Cell("")]
            rows = [
                [
                    Cell(layer.name or "(model)"),
                    Cell("yes" if layer.filtering else "no"),
                    Cell(str(layer.steps)),
                    Cell(f"{layer.dropped:.3%}" if layer.steps else "-"),
                    Cell(f"{layer.collapsed:.1%}" if layer.steps else "-"),
                    Cell(layer.backend or "-"),
                    Cell(layer.note),
                ]
                for layer in self
            ]
            filtering = sum(layer.filtering for layer in self)
            total = f"Filtering: {filtering} of {len(self)} norm layers."
            lines = [*table_lines(Table("", headings, rows)), total]
        return "\n".join([*lines, *map(str, self.guards)])


def status(model: nn.Module, *, reset: bool = False) -> Status:
    """Report whether each norm has been filtering, and what each `SampleGuard` has caught.

    The counts belong to this process, and are not in the state dict. Reading them waits for the
    device, so call this once an epoch rather than once a step.

    Args:
        model: Any model. Its batch and group norms are listed whether converted or not.
        reset: Start the counts again from zero afterwards.

    Returns:
        A list of `LayerStatus` records that prints as a table. Its `guards` holds those of the
        sample guards.

    Examples:
        >>> model = trimnorm.convert(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
        >>> y = model(torch.randn(64, 4))
        >>> trimnorm.status(model)[0].filtering
        True
    """
    records = Status()
    for layer, name in named_norms(model).items():
        if not isinstance(layer, FilteredNorm):
            frozen = norm_type(layer) == "frozen"
            note = "frozen" if frozen else f"not converted: {type(layer).__name__}"
            records.append(LayerStatus(name, note=note))
            continue
        reading = layer._tally.read()
        if layer.threshold is None:
            note = "threshold is None"
        elif not reading.steps:
            in_eval = not layer.training and has_statistics(layer)
            note = "never filtered: in eval mode" if in_eval else "never filtered: no step yet"
        else:
            note = "kept variance collapsed: try variance_floor=0.01" if reading.collapsed else ""
        filtering = layer.threshold is not None and reading.steps > 0
        records.append(LayerStatus(name, filtering, *reading, note=note))
        if reset:
            layer._tally.reset()
    records.guards = guard_statuses(model, reset)
    return records
