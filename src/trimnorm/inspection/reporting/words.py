"""Small helpers for reading an inspection's record and putting it into words."""

from collections.abc import Sequence
from typing import Any

Record = dict[str, Any]

_MOST_NAMED = 3


def tensors_of(layer: Record) -> dict[str, Record]:
    """A layer's tensors by role. The input's figures are the layer's own."""
    return ({"input": layer} if "formats" in layer else {}) | layer["tensors"]


def at_threshold(tensor: Record, threshold: float) -> Record:
    return next(row for row in tensor["thresholds"] if row["threshold"] == threshold)


def largest(values: Sequence[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def layer_name(name: str) -> str:
    """A Sequential's "1" would read as a number."""
    return f"layer {name}" if name[:1].isdigit() else name or "(the model)"


def named(names: Sequence[str]) -> str:
    words = [layer_name(name) for name in names]
    if len(words) > _MOST_NAMED + 1:
        words[_MOST_NAMED:] = [f"{len(words) - _MOST_NAMED} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def percent(share: float | None) -> str:
    if share is None:
        return "–"
    if 0 < share < 1e-6:
        return "<0.0001%"
    if 0.995 <= share < 1:
        return ">99%"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


def change(ratio: float) -> str:
    """A ratio as a signed percentage."""
    return ("−" if ratio < 1 else "") + percent(abs(1 - ratio))


def scope(record: Record) -> str:
    """One line on what was looked at."""
    layers, inputs = counted(len(record["layers"]), "layer"), counted(record["inputs"], "input")
    if record["mode"] == "training":
        steps = counted(record["steps"], "training step")
        seen = f"{layers} over {steps}, with full statistics from {record['batches']:,} ({inputs})"
    else:
        seen = (
            f"{layers} in {record['mode']} mode, {inputs} in {counted(record['batches'], 'batch')}"
        )
    return f"{seen}. An outlier lies beyond {record['threshold']:g} deviations."
