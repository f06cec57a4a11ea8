"""Findings about tails: whose they are, flat channels, and the inputs behind them."""

import glob
import math
import statistics
from collections.abc import Iterator, Sequence

from trimnorm.common.words import count
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.findings.formats import TRY_IT
from trimnorm.inspection.findings.peaks import massive
from trimnorm.inspection.findings.suspects import unguarded
from trimnorm.inspection.measure.tails import FLOOR, gaussian_tail
from trimnorm.inspection.record import (
    Finding,
    Layer,
    LayerWithInput,
    Record,
    Verdict,
    at_threshold,
    has_input,
    largest,
    layers_with_input,
)
from trimnorm.inspection.words import input_name, named, percent

JUDGED_AT = 4.0  # the advice does not move with the threshold that the user chose to look at
SWAY = 0.05  # of a channel's deviation, in its worst batch
SPECIFIC = 0.5  # of a channel's outliers, from its top inputs or from one class
HEAVY = 10.0  # a kurtosis that counts as swayed; a Gaussian's is 3
_CHANCE = 1e-4
_FEWEST_OUTLIERS = 10  # of a channel, to say where they come from; any one comes from one input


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
    # A few equal outliers hide each other from their batch's z, but not from all batches' kurtosis.
    kurtosis = largest(layer["kurtosis"]) or 0
    by_chance = 4 + 12 * math.sqrt(24 * layer["channels"] / layer["values"])  # standard errors
    if not (excess or extreme or kurtosis > by_chance):
        return "gaussian"
    return "swayed" if _narrows(layer) or kurtosis > HEAVY else "mild"


def _narrows(layer: LayerWithInput) -> bool:
    return at_threshold(layer, JUDGED_AT)["worst_std_ratio"] <= 1 - SWAY


def _names(layers: Sequence[Layer]) -> list[str]:
    return [layer["name"] for layer in layers]


def outliers(record: Record) -> Iterator[Finding]:
    judged = [layer for layer in layers_with_input(record) if layer["verdict"] != "unknown"]
    swayed = [layer for layer in judged if layer["verdict"] == "swayed"]
    mild = [layer for layer in judged if layer["verdict"] == "mild"]
    if judged and not swayed and not unguarded(record):
        worst = max(mild or judged, key=lambda layer: layer["max_z"] or 0)
        peak = f"The largest |z| is {worst['max_z']:.1f}, in {named([worst['name']])}."
        if mild:
            text = (
                f"Tails are heavier than a Gaussian's in {len(mild)} of {len(judged)} layers, but "
                f"the outliers change no channel's deviation by {SWAY:.0%}. {peak}"
            )
        else:
            text = f"No layer's input has more outliers than a Gaussian would. {peak}"
        kind = "mild_outliers" if mild else "gaussian"
        title = "Nothing needs filtering" if record["filterable"] else "No channel has heavy tails"
        if record["mode"] == "training" and record["spikes"]:
            title += " in the sampled steps"
            text += " A spike between those steps is not in these figures."
        yield finding(kind, "good", title, text, "", _names(mild))

    swayed.sort(key=lambda layer: -(largest(layer["kurtosis"]) or 0))
    for kind in dict.fromkeys(_kind(layer, record) for layer in swayed):
        yield _swayed(kind, [layer for layer in swayed if _kind(layer, record) == kind], record)


def _spoiled(record: Record) -> bool:
    """Whether suspects reach the layers at a size that would explain any tail."""
    return "too large" in unguarded(record)


def _kind(layer: Layer, record: Record) -> str:
    """Nearly every trained network has heavy tails, so only the data can make them a fault."""
    if _spoiled(record):
        return "outliers_from_suspects"
    if layer["filtering"]:
        return "already_filtered"
    if not record["screening"]["isolated"]:
        return "own_tails"
    return "convert" if layer["batch_norm"] and not unguarded(record) else "other_outliers"


def _evidence(layers: list[LayerWithInput]) -> str:
    worst, name = layers[0], named(_names(layers[:1]))
    text = f"They are in {named(_names(layers))}. Heaviest is" if len(layers) > 1 else "In"
    text += (
        f" {name}{', where' * (len(layers) > 1) or ','} one channel's kurtosis is "
        f"{largest(worst['kurtosis']) or 0:,.0f} (a Gaussian's is 3) and |z| reaches "
        f"{worst['max_z']:.1f}."
    )
    if _narrows(worst):
        ratio = at_threshold(worst, JUDGED_AT)["worst_std_ratio"]
        text += (
            f" Without the values beyond {JUDGED_AT:g} deviations, a channel would be "
            f"{percent(1 - ratio)} narrower in one batch."
        )
    return text


def _swayed(kind: str, layers: list[LayerWithInput], record: Record) -> Finding:
    names, text = _names(layers), _evidence(layers)
    share = f"{len(layers)} of {count(len(record['layers']), 'layer')}"
    if kind == "outliers_from_suspects":
        action = "The suspects may explain all of this, so deal with them and inspect again."
        if record["filterable"]:
            action += (
                " A filtered norm is no cure: it passes them on at full size, and training can "
                "diverge."
            )
        return finding(kind, "note", f"Outliers reach {share}", text, action, names)
    if kind == "already_filtered":
        action = "Keep filtering these layers."
        return finding(kind, "good", f"Filtering is at work in {share}", text, action, names)
    if kind == "own_tails":
        if record["screening"]["judged"]:
            text += " No input that reaches them is too large, so the tails are the network's own."
        else:
            text += " No input was checked: they are too few, or integers such as token ids."
        action = (
            "Such tails are usual in a trained network, and call for no change. They matter when "
            "you quantise."
        )
        if not massive(record):  # which says the same
            action += f" {TRY_IT}"
        return finding(kind, "note", f"Heavy tails in {share}", text, action, names)

    isolated = count(record["screening"]["isolated"], "input")
    text += (
        f" The data hold lone values far beyond their usual range, in {isolated} of otherwise "
        "ordinary size, which a SampleGuard would let pass."
    )
    action = "If those values are faults, mend them, or clip the inputs to their known range."
    if kind == "other_outliers":
        return finding(kind, "warn", f"Outliers dominate channels in {share}", text, action, names)
    action += (
        " If they are sound, a filter keeps them out of the statistics. Compare it with a control: "
        "steadier statistics do not always mean better accuracy."
    )
    listing = chosen = ""
    if len(names) < record["batch_norms"]:
        listing, chosen = f"layers = {list(map(glob.escape, names))!r}\n", ", layers=layers"
    code = (
        f"{listing}trimnorm.convert(model, threshold=2.0, variance_floor={FLOOR}{chosen})\n"
        "trimnorm.calibrate(model, batches)  # if the model is trained"
    )
    title = f"Outliers sway the statistics of {share}"
    return finding(kind, "warn", title, text, action, names, code)


def flat_channels(record: Record) -> Iterator[Finding]:
    layers = layers_with_input(record)
    flat = [layer for layer in layers if layer["nearly_constant"] and record["filterable"]]
    if (names := _names(flat)) and not _spoiled(record):  # beside a huge input, all else is flat
        channels = count(sum(len(layer["nearly_constant"]) for layer in layers), "channel")
        text = (
            f"In {named(names)}, a few values hold over {1 - FLOOR:.0%} of some channel's "
            "variance. A filter would divide by the little that is left."
        )
        action = f"If you filter these layers, set variance_floor={FLOOR}."
        title = f"Nearly constant: {channels}"
        filtered = any(layer["filtering"] for layer in flat)
        yield finding("nearly_constant", "warn" if filtered else "note", title, text, action, names)
    if names := _names([layer for layer in layers if layer["dead"]]):
        channels = count(sum(len(layer["dead"]) for layer in layers), "channel")
        text = f"In {named(names)}, some channels vary by less than eps over all the inputs."
        action = "Filtering leaves them alone. " * record["filterable"]
        action += "If more data does not wake them, prune them."
        yield finding("dead", "note", f"Dead: {channels}", text, action, names)


def causes(record: Record) -> Iterator[Finding]:
    isolated = record["screening"]["isolated"]
    channels = [
        (layer["name"], channel)
        for layer in layers_with_input(record)
        for channel in layer["worst_channels"]
        if layer["verdict"] in ("swayed", "mild") and channel["outliers"]
    ]
    if not channels or _spoiled(record):
        return
    name, worst = max(channels, key=lambda pair: pair[1]["max_z"])
    top, leading = worst["top_inputs"][0], len(worst["top_inputs"])
    text = (
        f"The largest, z = {top['z']:.1f}, is in channel {worst['channel']} of {named([name])}, on "
        f"{input_name(top)}. That channel's top "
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
    by_chance = not isolated and worst["outliers"] < _FEWEST_OUTLIERS
    if not by_chance and (
        one_input or _specific(worst["top_inputs_share"] or 0, worst["even_share"])
    ):
        title = "The largest outliers come from a few inputs"
        action = (
            "Look at those inputs, and at the values in those places."
            if isolated
            else "That channel probably detects something rare in them."
        )
    elif not by_chance and best and _specific(best["share"], best["even_share"]):
        title = "The largest outliers come from one class"
        action = "That channel probably detects the class; look at its top inputs to confirm."
    elif by_chance or worst["even_share"] >= SPECIFIC:
        title = "Too few inputs to tell what causes the outliers"
        action = "Inspect more inputs."
    else:
        title = "The largest outliers are spread over many inputs"
        action = "No handful of inputs stands out."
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
        yield finding("small_batches", "note", title, text, "Inspect with larger batches.", names)
    if names := record["layers_not_run"]:
        text = f"The model never called {named(names)} on a floating-point tensor."
        title = f"{count(len(names), 'layer')} not seen"
        yield finding("not_run", "note", title, text, "", names)
    if names := record["layers_with_padding"]:
        text = f"The attention mask fits no dimension of what {named(names)} got."
        title = f"Padding may count in {count(len(names), 'layer')}"
        action = "To be sure of their figures, inspect batches of one input, without padding."
        yield finding("padding_counted", "note", title, text, action, names)
