"""Findings about the layers' tails: where they come from, and whether they call for a filter."""

import glob
import math
import statistics
from collections.abc import Iterator

from trimnorm.common.words import count
from trimnorm.inspection.findings.suspects import unguarded_reasons
from trimnorm.inspection.measure.tails import FLOOR, gaussian_tail
from trimnorm.inspection.record import (
    Finding,
    Layer,
    LayerWithInput,
    Record,
    Verdict,
    at_threshold,
    finding,
    has_input,
    layers_with_input,
)
from trimnorm.inspection.words import input_name, layer_name, layer_names, percent

JUDGED_AT = 4.0  # the advice does not move with the threshold that the user chose to look at
# Tails are heavy if leaving them out narrows a channel by this share, or at this kurtosis.
HEAVY_NARROWING, HEAVY_KURTOSIS = 0.05, 10.0
SPECIFIC = 0.5  # of a channel's outliers, from its top inputs or from one class
_CHANCE = 1e-4
_FEWEST_OUTLIERS = 10  # of a channel, to say where they come from; any one comes from one input


def verdict(layer: Layer) -> Verdict:
    """Judge the tails of a layer's input: as a Gaussian's, mildly heavier, or heavy ("swayed")."""
    if not has_input(layer) or layer["max_z"] is None:
        return "unknown"
    if layer["values_per_batch"] - 1 <= JUDGED_AT**2:  # of n values, none has |z| over √(n − 1)
        return "unknown"
    expected = layer["values"] * gaussian_tail(JUDGED_AT)
    found = layer["values"] * at_threshold(layer, JUDGED_AT)["tail_fraction"]
    too_many = found > 2 * expected + 5 * math.sqrt(expected) + 5
    too_far = layer["values"] * gaussian_tail(layer["max_z"]) < _CHANCE
    # A few equal outliers hide each other from their batch's z, but not from all batches' kurtosis.
    kurtosis = layer["top_kurtosis"] or 0
    by_chance = 4 + 12 * math.sqrt(24 * layer["channels"] / layer["values"])  # standard errors
    if not (too_many or too_far or kurtosis > by_chance):
        return "gaussian"
    return "swayed" if _narrowing(layer) >= HEAVY_NARROWING or kurtosis > HEAVY_KURTOSIS else "mild"


def _narrowing(layer: LayerWithInput) -> float:
    """Return the most that leaving out the outliers narrows a channel in one batch, as a share."""
    return 1 - (at_threshold(layer, JUDGED_AT)["worst_std_ratio"] or 0)


def outliers(record: Record) -> Iterator[Finding]:
    """Report the layers with heavy tails, grouped by their likely cause, or that there are none."""
    judged = [layer for layer in layers_with_input(record) if layer["verdict"] != "unknown"]
    heavy = [layer for layer in judged if layer["verdict"] == "swayed"]
    mild = [layer for layer in judged if layer["verdict"] == "mild"]
    unguarded, screening = unguarded_reasons(record), record["screening"]
    if judged and not heavy and not unguarded:
        worst = max(mild or judged, key=lambda layer: layer["max_z"] or 0)
        text = "No layer's input has more outliers than a Gaussian would."
        if mild:
            text = (
                f"Tails are heavier than a Gaussian's in {len(mild)} of {len(judged)} layers, but "
                f"the outliers change no channel's deviation by {HEAVY_NARROWING:.0%}."
            )
        text += f" The largest |z| is {worst['max_z']:.1f}, in {layer_name(worst['name'])}."
        title = "Nothing needs filtering" if record["filterable"] else "No channel has heavy tails"
        if record["mode"] == "training" and record["spikes"]:
            title += " in the sampled steps"
            text += " A spike between those steps is not in these figures."
        kind = "mild_outliers" if mild else "gaussian"
        yield finding(kind, "good", title, text, layers=[layer["name"] for layer in mild])

    # Nearly every trained network has heavy tails, so only the data can make them a fault.
    by_kind: dict[str, list[LayerWithInput]] = {}
    for layer in sorted(heavy, key=lambda layer: -(layer["top_kurtosis"] or 0)):
        if "too large" in unguarded:
            kind = "outliers_from_suspects"
        elif layer["filtering"]:
            kind = "already_filtered"
        elif not screening["isolated"]:
            kind = "own_tails"
        else:
            kind = "convert" if layer["batch_norm"] and not unguarded else "other_outliers"
        by_kind.setdefault(kind, []).append(layer)
    yield from (_heavy_tails(kind, layers, record) for kind, layers in by_kind.items())


def _heavy_tails(kind: str, layers: list[LayerWithInput], record: Record) -> Finding:
    """Write the finding for one group of layers with heavy tails, of which the first is worst."""
    names, worst = [layer["name"] for layer in layers], layers[0]
    share = f"{len(layers)} of {count(len(record['layers']), 'layer')}"
    text = f"They are in {layer_names(names)}. " if len(layers) > 1 else ""
    text += (
        f"In {layer_name(worst['name'])}, one channel's kurtosis is "
        f"{worst['top_kurtosis'] or 0:,.0f} (a Gaussian's is 3) and |z| reaches "
        f"{worst['max_z']:.1f}."
    )
    if (narrowing := _narrowing(worst)) >= HEAVY_NARROWING:
        text += (
            f" Without the values beyond {JUDGED_AT:g} deviations, a channel would be "
            f"{percent(narrowing)} narrower in one batch."
        )

    if kind == "outliers_from_suspects":
        text += " The suspects may explain all of this."
        if record["filterable"]:
            text += " A filtered norm is no cure for them: it passes them on at full size."
        return finding(kind, "note", f"Outliers reach {share}", text, layers=names)
    if kind == "already_filtered":
        return finding(kind, "good", f"Filtering is at work in {share}", text, layers=names)
    if kind == "own_tails":
        if record["screening"]["judged"]:
            text += " No input that reaches them is too large, so the tails are the network's own."
        else:
            text += " No input was checked: they are too few, or integers such as token ids."
        text += " Such tails are usual in a trained network, and matter only when you quantise."
        return finding(kind, "note", f"Heavy tails in {share}", text, layers=names)

    isolated = count(record["screening"]["isolated"], "input")
    text += (
        f" The data hold lone values far beyond their usual range, in {isolated} of otherwise "
        "ordinary size, which a guard would let pass."
    )
    action, code = "If those values are faults, mend them, or clip the inputs to their range.", None
    if kind == "convert":
        action += (
            " If they are sound, a filter keeps them out of the statistics. Compare it with a "
            "control: steadier statistics do not always mean better accuracy."
        )
        listing = chosen = ""
        if len(names) < record["batch_norms"]:
            listing, chosen = f"layers = {list(map(glob.escape, names))!r}\n", ", layers=layers"
        code = (
            f"{listing}trimnorm.convert(model, threshold=2.0{chosen})\n"
            "trimnorm.calibrate(model, batches)  # if the model is trained"
        )
    title = f"Outliers dominate channels in {share}"
    return finding(kind, "warn", title, text, action=action, layers=names, code=code)


def flat_channels(record: Record) -> Iterator[Finding]:
    """Report dead channels, and those that are flat but for their outliers."""
    layers = layers_with_input(record)
    flat = [layer for layer in layers if layer["nearly_constant"] and record["filterable"]]
    if flat and "too large" not in unguarded_reasons(record):  # beside a huge input, all is flat
        names = [layer["name"] for layer in flat]
        title = f"Nearly constant: {count(sum(len(x['nearly_constant']) for x in flat), 'channel')}"
        text = (
            f"In {layer_names(names)}, a few values hold over {1 - FLOOR:.0%} of some channel's "
            "variance. Without its variance_floor, a filter would divide by what little is left."
        )
        if any(layer["filtering"] and (layer["variance_floor"] or 0) < FLOOR for layer in flat):
            action = f"Set variance_floor={FLOOR} in these layers."
            yield finding("nearly_constant", "warn", title, text, action=action, layers=names)
        else:
            yield finding("nearly_constant", "note", title, text, layers=names)
    if names := [layer["name"] for layer in layers if layer["dead"]]:
        title = f"Dead: {count(sum(len(layer['dead']) for layer in layers), 'channel')}"
        text = (
            f"In {layer_names(names)}, some channels vary by less than eps over all the inputs. "
            "They do no harm, and their tiny values count against no number format."
        )
        yield finding("dead", "note", title, text, layers=names)


def causes(record: Record) -> Iterator[Finding]:
    """Say whether the largest outliers come from a few inputs, from one class, or from many."""
    channels = [
        (layer["name"], channel)
        for layer in layers_with_input(record)
        for channel in layer["worst_channels"]
        if layer["verdict"] in ("swayed", "mild") and channel["outliers"]
    ]
    if not channels or "too large" in unguarded_reasons(record):
        return
    name, worst = max(channels, key=lambda pair: pair[1]["max_z"])
    top, leading, best = worst["top_inputs"][0], len(worst["top_inputs"]), worst["top_class"]
    text = (
        f"The largest, z = {top['z']:.1f}, is in channel {worst['channel']} of {layer_name(name)}, "
        f"on {input_name(top)}. That channel's top {count(leading, 'input')} "
        f"({percent(worst['even_share'])} of all) give {percent(worst['top_inputs_share'])} of its "
        f"{count(worst['outliers'], 'outlier')}."
    )
    if best:
        text += (
            f" Class {best['label']} ({percent(best['even_share'])} of the inputs) gives "
            f"{percent(best['share'])}."
        )
    if len(channels) > 1:
        median = statistics.median(channel["top_inputs_share"] or 0 for _, channel in channels)
        text += f" Over the {len(channels)} worst channels, the top inputs' median share is "
        text += f"{percent(median)}."

    def specific(share: float, even_share: float) -> bool:
        return share >= max(SPECIFIC, 2 * even_share)

    isolated, action = record["screening"]["isolated"], ""
    by_chance = not isolated and worst["outliers"] < _FEWEST_OUTLIERS
    one_input = specific(top["outliers"] / worst["outliers"], worst["even_share"] / leading)
    few_inputs = one_input or specific(worst["top_inputs_share"] or 0, worst["even_share"])
    if few_inputs and not by_chance:
        title = "The largest outliers come from a few inputs"
        if isolated:
            action = "Look at those inputs, and at the values in those places."
        else:
            text += " The channel probably detects something rare in them."
    elif best and specific(best["share"], best["even_share"]) and not by_chance:
        title = "The largest outliers come from one class"
        text += " The channel probably detects that class."
    elif by_chance or worst["even_share"] >= SPECIFIC:
        title = "Too few inputs to tell what causes the outliers"
    else:
        title = "The largest outliers are spread over many inputs"
    yield finding("causes", "note", title, text, action=action, layers=[name])


def unjudged_layers(record: Record) -> Iterator[Finding]:
    """Name the layers whose figures are missing or in doubt."""
    layers = [layer for layer in layers_with_input(record) if layer["values"]]
    if names := [layer["name"] for layer in layers if layer["verdict"] == "unknown"]:
        title = "Batches too small to show outliers"
        text = (
            f"In {layer_names(names)}, a channel has at most {int(JUDGED_AT**2) + 1} values a "
            f"batch, so none can lie beyond {JUDGED_AT:g} deviations."
        )
        action = "Inspect with larger batches." if len(names) == len(layers) else ""
        yield finding("small_batches", "note", title, text, action=action, layers=names)
    if names := record["layers_not_run"]:
        text = f"The model never called {layer_names(names)} on a floating-point tensor."
        yield finding(
            "not_run", "note", f"{count(len(names), 'layer')} not seen", text, layers=names
        )
    if names := record["layers_with_padding"]:
        title = f"Padding may count in {count(len(names), 'layer')}"
        text = f"The attention mask fits no dimension of what {layer_names(names)} got."
        action = "To be sure of their figures, inspect batches of one input, without padding."
        yield finding("padding_counted", "note", title, text, action=action, layers=names)
