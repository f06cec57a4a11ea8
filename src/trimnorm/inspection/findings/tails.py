"""Findings about tails: which layers to convert, flat channels, and the inputs to blame."""

import glob
import math
import statistics
from collections.abc import Iterator, Sequence

from trimnorm.common.words import count
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.measure.tails import FLOOR, gaussian_tail
from trimnorm.inspection.record import (
    Finding,
    Layer,
    LayerWithInput,
    Record,
    Verdict,
    at_threshold,
    has_input,
    layers_with_input,
)
from trimnorm.inspection.words import named, percent

JUDGED_AT = 4.0  # the advice does not move with the threshold that the user chose to look at
SWAY = 0.05  # of a channel's deviation, in its worst batch
SPECIFIC = 0.5  # of a channel's outliers, from its top inputs or from one class
_CHANCE = 1e-4


def verdict(layer: Layer) -> Verdict:
    """One of swayed (by outliers), mild (outliers), gaussian (or lighter tails) and unknown."""
    if not has_input(layer) or layer["max_z"] is None:
        return "unknown"
    if layer["values_per_batch"] - 1 <= JUDGED_AT**2:
        return "unknown"
    judged = at_threshold(layer, JUDGED_AT)
    expected = layer["values"] * gaussian_tail(JUDGED_AT)
    excess = judged["tail_fraction"] * layer["values"] > 2 * expected + 5 * math.sqrt(expected) + 5
    extreme = layer["values"] * gaussian_tail(layer["max_z"]) < _CHANCE
    if not (excess or extreme):
        return "gaussian"
    return "swayed" if judged["worst_std_ratio"] <= 1 - SWAY else "mild"


def _names(layers: Sequence[Layer]) -> list[str]:
    return [layer["name"] for layer in layers]


def outliers(record: Record) -> Iterator[Finding]:
    judged = [layer for layer in layers_with_input(record) if layer["verdict"] != "unknown"]
    swayed = [layer for layer in judged if layer["verdict"] == "swayed"]
    mild = [layer for layer in judged if layer["verdict"] == "mild"]
    if judged and not swayed:
        worst = max(mild or judged, key=lambda layer: layer["max_z"] or 0)
        largest = f"The largest |z| is {worst['max_z']:.1f}, in {named([worst['name']])}."
        if mild:
            text = (
                f"Tails are heavier than a Gaussian's in {len(mild)} of {len(judged)} layers, but "
                f"filtering would change no channel's deviation by {SWAY:.0%}. {largest}"
            )
        else:
            text = f"No layer's input has more outliers than a Gaussian would. {largest}"
        kind = "mild_outliers" if mild else "gaussian"
        title = "Nothing needs filtering"
        if record["mode"] == "training" and record["spikes"]:
            title += " in the sampled steps"
            text += " A spike between those steps is not in these figures."
        yield finding(kind, "good", title, text, "", _names(mild))

    swayed.sort(key=lambda layer: at_threshold(layer, JUDGED_AT)["worst_std_ratio"])
    for kind in ("convert", "already_filtered", "other_outliers"):
        if layers := [layer for layer in swayed if _remedy(layer) == kind]:
            yield _swayed(kind, layers, record)


def _remedy(layer: Layer) -> str:
    if layer["filtering"]:
        return "already_filtered"
    return "convert" if layer["batch_norm"] else "other_outliers"


def _swayed(kind: str, layers: list[LayerWithInput], record: Record) -> Finding:
    worst, names = at_threshold(layers[0], JUDGED_AT), _names(layers)
    share = f"{len(layers)} of {count(len(record['layers']), 'layer')}"
    text = (
        f"In {named(names)}, values beyond {JUDGED_AT:g} deviations widen some channel by "
        f"{SWAY:.0%} or more. Worst is {named(names[:1])}: dropping "
        f"{percent(worst['tail_fraction'])} of its input (a Gaussian would lose "
        f"{percent(worst['gaussian_tail_fraction'])}) narrows one channel by "
        f"{percent(1 - worst['worst_std_ratio'])} in one batch, and |z| reaches "
        f"{layers[0]['max_z']:.1f}."
    )
    if kind == "already_filtered":
        action = "Keep filtering these layers."
        return finding(kind, "good", f"Filtering is at work in {share}", text, action, names)
    if kind == "other_outliers":
        action = (
            "These are not trainable batch norms, so there is nothing to convert as they stand. "
            "Keep them in a wide format, or scale them per channel when you quantise."
        )
        return finding(kind, "warn", f"Outliers dominate channels in {share}", text, action, names)
    action = (
        "Convert these layers if you train further, and compare with a control: steadier "
        "statistics do not always mean better accuracy."
    )
    floor = f", variance_floor={FLOOR}" if any(x["nearly_constant"] for x in layers) else ""
    listing = chosen = ""
    if len(names) < record["batch_norms"]:
        listing, chosen = f"layers = {list(map(glob.escape, names))!r}\n", ", layers=layers"
    code = (
        f"{listing}trimnorm.convert(model, threshold={JUDGED_AT}{floor}{chosen})\n"
        "trimnorm.calibrate(model, batches)  # if the model is trained"
    )
    title = f"Outliers sway the statistics of {share}"
    return {**finding(kind, "warn", title, text, action, names), "code": code}


def flat_channels(record: Record) -> Iterator[Finding]:
    layers = layers_with_input(record)
    if names := _names([layer for layer in layers if layer["nearly_constant"]]):
        channels = count(sum(len(layer["nearly_constant"]) for layer in layers), "channel")
        text = (
            f"In {named(names)}, a few values hold over {1 - FLOOR:.0%} of some channel's "
            "variance. A filter would divide by the little that is left."
        )
        action = f"If you filter these layers, set variance_floor={FLOOR}."
        title = f"Nearly constant: {channels}"
        yield finding("nearly_constant", "warn", title, text, action, names)
    if names := _names([layer for layer in layers if layer["dead"]]):
        channels = count(sum(len(layer["dead"]) for layer in layers), "channel")
        text = f"In {named(names)}, some channels vary by less than eps over all the inputs."
        action = "Filtering leaves them alone. If more data does not wake them, prune them."
        yield finding("dead", "note", f"Dead: {channels}", text, action, names)


def causes(record: Record) -> Iterator[Finding]:
    channels = [
        (layer["name"], channel)
        for layer in layers_with_input(record)
        for channel in layer["worst_channels"]
        if layer["verdict"] in ("swayed", "mild") and channel["outliers"]
    ]
    if not channels:
        return
    name, worst = max(channels, key=lambda pair: pair[1]["max_z"])
    top, leading = worst["top_inputs"][0], len(worst["top_inputs"])
    text = (
        f"The largest, z = {top['z']:.1f}, is in channel {worst['channel']} of {named([name])}, on "
        f"{top['id'] or 'input ' + str(top['index'])}. That channel's top "
        f"{count(leading, 'input')} ({percent(worst['even_share'])} of all) give "
        f"{percent(worst['top_inputs_share'])} of its {count(worst['outliers'], 'outlier')}."
    )
    if best := worst["top_class"]:
        text += (
            f" Class {best['label']} ({percent(best['even_share'])} of the inputs) gives "
            f"{percent(best['share'])}."
        )
    if len(channels) > 1:
        median = statistics.median(channel["top_inputs_share"] or 0 for _, channel in channels)
        text += f" Over the {len(channels)} worst channels, the top inputs' median share is "
        text += f"{percent(median)}."
    one_input = _specific(top["outliers"] / worst["outliers"], worst["even_share"] / leading)
    if one_input or _specific(worst["top_inputs_share"] or 0, worst["even_share"]):
        title = "The largest outliers come from a few inputs"
        action = "Look at those inputs. If they are damaged or wrongly scaled, mend the data first."
    elif best and _specific(best["share"], best["even_share"]):
        title = "The largest outliers come from one class"
        action = "That channel probably detects the class; look at its top inputs to confirm."
    elif worst["even_share"] >= SPECIFIC:
        title = "Too few inputs to tell what causes the outliers"
        action = "Inspect more inputs."
    else:
        title = "The largest outliers are spread over many inputs"
        action = "Removing a few inputs would not remove them."
    yield finding("causes", "note", title, text, action, [name])


def _specific(share: float, even_share: float) -> bool:
    return share >= max(SPECIFIC, 2 * even_share)


def unjudged(record: Record) -> Iterator[Finding]:
    small = [x for x in layers_with_input(record) if x["verdict"] == "unknown" and x["values"]]
    if names := _names(small):
        fewest = int(JUDGED_AT**2) + 1
        text = (
            f"In {named(names)}, a channel has at most {fewest} values a batch, so none can lie "
            f"beyond {JUDGED_AT:g} deviations."
        )
        title = "Batches too small to show outliers"
        yield finding("small_batches", "warn", title, text, "Inspect with larger batches.", names)
    if names := record["layers_not_run"]:
        text = f"The model never called {named(names)} on a floating-point tensor."
        title = f"{count(len(names), 'layer')} not seen"
        yield finding("not_run", "note", title, text, "", names)
