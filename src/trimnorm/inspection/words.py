"""The inspector's names and figures in words, for the findings, the summary and the page."""

from collections.abc import Sequence

from trimnorm.common.tables import MISSING
from trimnorm.common.words import count, listed
from trimnorm.inspection.record import LOSS, PeakFigures, Record, Suspect, TopInput

_MOST_NAMED = 4


def layer_name(name: str) -> str:
    """A Sequential's "1" would read as a number."""
    return f"layer {name}" if name[:1].isdigit() else name or "(the model)"


def named(names: Sequence[str]) -> str:
    return listed([layer_name(name) for name in names], _MOST_NAMED)


def tensor_name(layer: str, role: str) -> str:
    return "the loss" if role == LOSS else f"the {role} of {layer_name(layer)}"


def input_name(sample: Suspect | TopInput | PeakFigures) -> str:
    """An id such as "7" would read as a count."""
    name = sample["id"]
    return f"input {sample['index']}" if not name else f"id {name}" if name.isdigit() else name


def figure(value: float | None) -> str:
    """Three digits, or all those of a whole number below a million."""
    if value is None:
        return MISSING
    return (f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}").replace("-", "−")


def position_text(peak: PeakFigures) -> str:
    return ", ".join(map(str, peak["position"])) if peak["grid"] not in ([], [1]) else ""


def peak_place(peak: PeakFigures) -> str:
    text = f"channel {peak['channel']}"
    if position := position_text(peak):
        text += f" at position {position if len(peak['grid']) == 1 else f'({position})'}"
    return text if peak["index"] is None else f"{text} of {input_name(peak)}"


def size_text(suspect: Suspect) -> str:
    size = suspect["size"]
    if size is None or suspect["reason"] == "not finite":
        return MISSING
    return f"{size:,.0f}×" if 10 <= size < 1e6 else f"{size:.2g}×"


def percent(share: float | None) -> str:
    if share is None:
        return MISSING
    if 0 < share < 1e-6:
        return "<0.0001%"
    if 0.995 <= share < 1:
        return ">99%"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def change(ratio: float) -> str:
    """A ratio as a signed percentage. It is rounded, since a bound can't take a sign."""
    share = round(abs(1 - ratio), 6)
    size = f"{share:.1%}" if 0.995 <= share < 1 else percent(share)
    return "−" * (ratio < 1 and share > 0) + size


def what_was_seen(record: Record) -> str:
    layers, inputs = count(len(record["layers"]), "layer"), count(record["inputs"], "input")
    if record["mode"] == "training":
        steps = count(record["steps"], "training step")
        seen = f"{layers} over {steps}, with full statistics from {record['batches']:,} ({inputs})"
    else:
        batches = count(record["batches"], "batch")
        seen = f"{layers} in {record['mode']} mode, {inputs} in {batches}"
    return f"{seen}. An outlier lies beyond {record['threshold']:g} deviations."
