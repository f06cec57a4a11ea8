"""Layers, inputs and figures as text, for the findings, the summary and the page."""

from collections.abc import Sequence

from trimnorm.common.tables import MISSING
from trimnorm.common.words import count, listed
from trimnorm.inspection.record import LOSS, PeakFigures, Record, Suspect, TopInput


def layer_name(name: str) -> str:
    """Make a module's path readable: a Sequential's "1" alone would read as a number."""
    return f"layer {name}" if name[:1].isdigit() else name or "(the model)"


def layer_names(names: Sequence[str]) -> str:
    """List a few layers, and count the rest."""
    return listed([layer_name(name) for name in names], 4)


def tensor_name(layer: str, role: str) -> str:
    """Name a tensor, as in "the output of bn1"."""
    return "the loss" if role == LOSS else f"the {role} of {layer_name(layer)}"


def input_name(sample: Suspect | TopInput | PeakFigures) -> str:
    """Name an input by its id, or else by its index. An id of digits alone gets the word "id"."""
    name = sample["id"]
    return f"input {sample['index']}" if not name else f"id {name}" if name.isdigit() else name


def figure(value: float | None) -> str:
    """Write a number with three digits, or with all its whole digits if it is below a million."""
    if value is None:
        return MISSING
    return (f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}").replace("-", "−")


def percent(share: float | None) -> str:
    """Write a share as a percentage that never rounds to 0% or 100% unless it is that."""
    if share is None:
        return MISSING
    if 0 < share < 1e-6:
        return "<0.0001%"
    if 0.995 <= share < 1:
        return ">99%"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def change(ratio: float | None) -> str:
    """Write a ratio as a signed percentage: 0.75 is "−25%"."""
    if ratio is None:
        return MISSING
    share = round(abs(1 - ratio), 6)  # `percent` would give a bound, which cannot take a sign
    size = f"{share:.1%}" if 0.995 <= share < 1 else percent(share)
    return "−" * (ratio < 1 and share > 0) + size


def position_text(peak: PeakFigures) -> str:
    """Write a peak's position in its feature map, or nothing if that has only one place."""
    return ", ".join(map(str, peak["position"])) if peak["grid"] not in ([], [1]) else ""


def peak_place(peak: PeakFigures) -> str:
    """Say where a peak lies, as in "channel 447 at position 0 of input 12"."""
    text = f"channel {peak['channel']}"
    if position := position_text(peak):
        text += f" at position {position if len(peak['grid']) == 1 else f'({position})'}"
    return text if peak["index"] is None else f"{text} of {input_name(peak)}"


def size_text(suspect: Suspect) -> str:
    """Write a suspect's size as a multiple of the usual one, as in "356×"."""
    size = suspect["size"]
    if size is None or suspect["reason"] == "not finite":
        return MISSING
    return f"{size:,.0f}×" if 10 <= size < 1e6 else f"{size:.2g}×"


def scope(record: Record) -> str:
    """Say in one sentence how many layers and inputs were measured."""
    layers, inputs = count(len(record["layers"]), "layer"), count(record["inputs"], "input")
    if record["mode"] == "training":
        steps = count(record["steps"], "training step")
        return f"{layers} over {steps}, with full statistics from {record['batches']:,} ({inputs})."
    return f"{layers} in {record['mode']} mode, {inputs} in {count(record['batches'], 'batch')}."
