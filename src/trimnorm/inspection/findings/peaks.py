"""The finding about values that dwarf the rest of their tensor, which z does not show."""

from collections.abc import Iterator

from trimnorm.common.words import count
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.findings.formats import TRY_IT
from trimnorm.inspection.findings.suspects import unguarded
from trimnorm.inspection.record import Finding, PeakFigures, Record, peaks_of
from trimnorm.inspection.words import figure, peak_place, tensor_name

MASSIVE = 2 * 127  # times the median, which int8 then rounds to zero if it is to keep the peak


def massive(record: Record) -> list[tuple[str, str, PeakFigures]]:
    return [each for each in peaks_of(record) if (each[2]["ratio"] or 0) > MASSIVE]


def massive_values(record: Record) -> Iterator[Finding]:
    if not (found := massive(record)) or "too large" in unguarded(record):
        return
    # An input first, since those are what a quantiser rounds.
    layer, role, peak = min(found, key=lambda each: each[1] != "input")
    title = f"A value of {figure(peak['value'])} where the median size is {figure(peak['median'])}"
    text = (
        f"That is {figure(peak['ratio'])} times as large, in {tensor_name(layer, role)}: "
        f"{peak_place(peak)}."
    )
    other, other_role, highest = max(found, key=lambda each: abs(each[2]["value"]))
    if figure(abs(highest["value"])) != figure(abs(peak["value"])):
        text += (
            f" Such values reach {figure(highest['value'])}, in {tensor_name(other, other_role)}."
        )
    tensors = count(len(peaks_of(record)), "tensor")
    text += (
        f" The ratio is over {MASSIVE} in {len(found)} of {tensors}. "
        "There an int8 scale for the whole tensor either clips the largest value or rounds "
        "half of the values to zero. z hides such values where they widen their own channel."
    )
    action = f"They matter only in narrow formats. {TRY_IT}"
    layers = dict.fromkeys(name for name, _, _ in found)
    yield finding("massive_values", "note", title, text, action, layers)
