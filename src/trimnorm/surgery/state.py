"""What each norm layer and each guard of a model has been doing."""

from dataclasses import dataclass

from torch import nn

from trimnorm.common.tables import Cell, Table, numeric, table_lines
from trimnorm.guards.status import GuardStatus, guard_statuses
from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery.folding import has_statistics
from trimnorm.surgery.kinds import is_frozen
from trimnorm.surgery.selection import named_norms


@dataclass(frozen=True)
class LayerStatus:
    """One norm layer, since its conversion or the last reset."""

    name: str
    filtering: bool = False  # it has a threshold, and has used a batch's statistics
    steps: int = 0  # calls that used the batch's statistics
    dropped: float = 0.0  # mean share of values left out of them
    collapsed: float = 0.0  # share of steps that kept under 1% of the variance; worst channel
    backend: str | None = None
    note: str = ""  # why it is not filtering, or what to do


class Status(list[LayerStatus]):
    """A list of the norms that prints as a table, with a line for each of `guards`."""

    guards: tuple[GuardStatus, ...] = ()

    def __repr__(self) -> str:
        return "\n".join([self._table(), *map(str, self.guards)])

    def _table(self) -> str:
        if not self:
            return "The model has no batch norm or group norm."
        figures = map(numeric, ("steps", "dropped", "collapsed"))
        headings = [Cell("layer"), Cell("filtering"), *figures, Cell("backend"), Cell("")]
        lines = table_lines(Table("", headings, [list(map(Cell, _row(layer))) for layer in self]))
        filtering = sum(layer.filtering for layer in self)
        return "\n".join([*lines, f"Filtering: {filtering} of {len(self)} norm layers."])


def status(model: nn.Module, *, reset: bool = False) -> Status:
    """For each norm layer: has it been filtering, and what share of the values does it drop?
    For each `SampleGuard`: how many samples has it caught?

    Print the result, or read its records. `reset` starts the counts again afterwards. This waits
    for the device, so call it once an epoch rather than once a step.
    """
    records = Status()
    for layer, name in named_norms(model).items():
        if not isinstance(layer, FilteredNorm):
            note = "frozen" if is_frozen(layer) else f"not converted: {type(layer).__name__}"
            records.append(LayerStatus(name, note=note))
            continue
        reading = layer._tally.read()
        filtering = layer.threshold is not None and reading.steps > 0
        note = _note(layer, reading.steps, reading.collapsed)
        records.append(LayerStatus(name, filtering, *reading, note=note))
        if reset:
            layer._tally.reset()
    records.guards = guard_statuses(model, reset)
    return records


def _note(layer: FilteredNorm, steps: int, collapsed: float) -> str:
    if layer.threshold is None:
        return "threshold is None"
    if not steps:
        kept_in_eval = not layer.training and has_statistics(layer)
        return "never filtered: in eval mode" if kept_in_eval else "never filtered: no step yet"
    return "kept variance collapsed: try variance_floor=0.01" if collapsed else ""


def _row(layer: LayerStatus) -> tuple[str, str, str, str, str, str, str]:
    return (
        layer.name or "(model)",
        "yes" if layer.filtering else "no",
        str(layer.steps),
        f"{layer.dropped:.3%}" if layer.steps else "-",
        f"{layer.collapsed:.1%}" if layer.steps else "-",
        layer.backend or "-",
        layer.note,
    )
