"""An inspection's tables, for the summary and the page."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Final

from markupsafe import Markup

from trimnorm.common.tables import MISSING, Cell, Table, numeric
from trimnorm.inspection.record import (
    FitVerdict,
    Layer,
    LayerWithInput,
    PeakFigures,
    Record,
    SpikeNote,
    Suspect,
    ThresholdEffect,
    at_threshold,
    fits_of,
    largest,
    layers_with_input,
    tensors_of,
    worst_verdict,
)
from trimnorm.inspection.words import (
    change,
    figure,
    input_name,
    layer_name,
    percent,
    position_text,
    size_text,
    tensor_name,
)
from trimnorm.report.page import number

_TERMS: Final = "verdict", "scaled_verdict"


def suspects_table(suspects: Sequence[Suspect]) -> Table:
    rows = [
        [*map(Cell, (input_name(each), each["reason"], str(each["index"]), size_text(each)))]
        for each in suspects
    ]
    return _table(["suspect", "reason"], ["index", "size over typical"], rows)


def spikes_table(spikes: Sequence[SpikeNote]) -> Table:
    rows = []
    for spike in spikes:
        suspects = ", ".join(map(input_name, spike["suspects"])) or MISSING
        where = tensor_name(spike["layer"], spike["tensor"])
        peak = "not finite" if spike["nonfinite"] else number(spike["peak"])
        rows.append(
            [*map(Cell, (str(spike["step"]), where, suspects, peak, number(spike["usual"])))]
        )
    return _table(["Step", "First in", "Suspects in its batch"], ["Reached", "Usual"], rows)


def outliers_table(layers: Sequence[LayerWithInput]) -> Table:
    rows = []
    for layer in layers:
        z, kurtosis = number(layer["max_z"], ".1f"), number(largest(layer["kurtosis"]), ".1f")
        texts = layer_name(layer["name"]), z, percent(layer["tail_fraction"]), kurtosis
        rows.append([*map(Cell, texts), Cell(layer["verdict"])])
    figures = ["largest |z|", "outliers", "top kurtosis", "verdict"]
    return _table(["layer's input"], figures, rows)


def peaks_table(peaks: Sequence[tuple[str, str, PeakFigures]]) -> Table:
    rows = []
    for layer, role, peak in peaks:
        source = MISSING if peak["index"] is None else input_name(peak)
        sizes = map(figure, (peak["value"], peak["median"], peak["ratio"]))
        place = position_text(peak) or MISSING, str(peak["channel"])
        rows.append([*map(Cell, (f"{layer_name(layer)} {role}", source, *place, *sizes))])
    figures = ["position", "channel", "largest", "median |x|", "ratio"]
    return _table(["largest value of", "in"], figures, rows)


def thresholds_table(effects: Sequence[ThresholdEffect], chosen: float) -> Table:
    rows = []
    for effect in effects:
        shares = map(percent, (effect["tail_fraction"], effect["gaussian_tail_fraction"]))
        changes = map(change, (effect["std_ratio"], effect["worst_std_ratio"]))
        texts = f"{effect['threshold']:g}", *shares, *changes
        style = "shaded" * (effect["threshold"] == chosen)
        rows.append([Cell(x, style) for x in (*texts, f"{number(effect['mean_shift'], '.3f')} σ")])
    deviations = "Deviation, median channel", "Deviation, worst channel and batch"
    figures = ["Dropped", "A Gaussian loses", *deviations, "Mean, largest move"]
    return _table(["Threshold"], figures, rows)


def pooled_thresholds(record: Record) -> list[ThresholdEffect]:
    """What each threshold would do, over the inputs of all layers."""
    layers = [layer for layer in layers_with_input(record) if layer["values"]]
    sizes = [layer["values"] for layer in layers]

    def pooled(threshold: float) -> ThresholdEffect:
        rows = [at_threshold(layer, threshold) for layer in layers]
        return {
            **rows[0],
            "tail_fraction": statistics.fmean([row["tail_fraction"] for row in rows], sizes),
            "mean_shift": max(row["mean_shift"] for row in rows),
            "std_ratio": statistics.median(row["std_ratio"] for row in rows),
            "worst_std_ratio": min(row["worst_std_ratio"] for row in rows),
        }

    return [pooled(row["threshold"]) for row in layers[0]["thresholds"]] if layers else []


def verdicts_table(record: Record) -> Table:
    """Each format's verdicts at its worst tensor. Files of the first release give no rows."""
    rows = [
        [Cell(kind), Cell(format), *(_verdict(worst_verdict(fits, terms)) for terms in _TERMS)]
        for (kind, format), fits in fits_of(record).items()
        if "verdict" in fits[0][1]
    ]
    return _table(["tensors", "format", "without a scale", "with a scale for each"], [], rows)


def worst_fits_table(record: Record) -> Table:
    """Each format at its worst, for activations and for gradients."""
    rows, above = [], None
    for (kind, format), named_fits in fits_of(record).items():
        fits = [fit for _, fit in named_fits]
        overflowing = sum(fit["overflow"] > 0 or fit.get("verdict") == "overflows" for fit in fits)
        texts = (
            f"{overflowing} of {len(fits)}",
            percent(max(fit["underflow"] for fit in fits)),
            _lowest_decibels(fit["snr_db"] for fit in fits),
            percent(largest([fit.get("scaled_underflow") for fit in fits])),
            _lowest_decibels(fit["best_snr_db"] for fit in fits),
        )
        rows.append([Cell("" if kind == above else kind), Cell(format), *map(Cell, texts)])
        above = kind
    unscaled = "Overflow in", "Most underflow", "Lowest SNR, dB"
    scaled = "With scales, most underflow", "With best scales, dB"
    return _table(["Tensors", "Format"], [*unscaled, *scaled], rows)


def fits_table(layer: Layer) -> Table:
    rows = []
    for role, tensor in tensors_of(layer).items():
        for index, (format, fit) in enumerate(tensor["formats"].items()):
            verdicts = map(_verdict, (fit.get("verdict"), fit.get("scaled_verdict")))
            overflow = Cell(percent(fit["overflow"]), "best" * bool(fit["overflow"]))
            texts = (
                *map(percent, (fit["underflow"], fit["subnormal"])),
                _lowest_decibels([fit["snr_db"]]),
                f"{fit['values_used']:,} of {fit['values_available']:,}",
                Markup("2<sup>{}</sup>").format(round(math.log2(fit["best_scale"]))),
                _lowest_decibels([fit["best_snr_db"]]),
            )
            names = Cell("" if index else role), Cell(format)
            rows.append([*names, *verdicts, overflow, *map(Cell, texts)])
    unscaled = "Overflow", "Underflow", "Subnormal", "SNR, dB", "Values used"
    headings = ["Tensor", "Format", "Without a scale", "With a scale"]
    return _table(headings, [*unscaled, "Best scale", "SNR there, dB"], rows)


def _verdict(verdict: FitVerdict | None) -> Cell:
    return Cell(verdict, tag="good" if verdict == "fits" else "plain") if verdict else Cell(MISSING)


def _table(names: list[str], figures: list[str], rows: list[list[Cell]]) -> Table:
    return Table("", [*map(Cell, names), *map(numeric, figures)], rows)


def _lowest_decibels(ratios: Iterable[float | None]) -> str:
    lossy = [ratio for ratio in ratios if ratio is not None]
    return number(min(lossy), ".1f") if lossy else "exact"
