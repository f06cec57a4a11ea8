"""An inspection's tables, for the summary and the page."""

import math
import statistics
from collections.abc import Iterable, Sequence

from markupsafe import Markup

from trimnorm.common.tables import MISSING, Cell, Table, numeric
from trimnorm.inspection.record import (
    FitVerdict,
    Layer,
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


def suspects_table(suspects: Sequence[Suspect]) -> Table:
    """Tabulate suspects, each with the channel and the value that are at fault."""
    rows = []
    for each in suspects:
        channel = MISSING if each["channel"] is None else str(each["channel"])
        figures = str(each["index"]), size_text(each), channel, figure(each["value"])
        rows.append([input_name(each), each["reason"], *figures])
    return _table(["Suspect", "Reason"], ["Index", "Size over usual", "Channel", "Value"], rows)


def spikes_table(spikes: Sequence[SpikeNote]) -> Table:
    """Tabulate a watcher's spikes."""
    rows = []
    for spike in spikes:
        suspects = ", ".join(map(input_name, spike["suspects"])) or MISSING
        where = tensor_name(spike["layer"], spike["tensor"])
        peak = "not finite" if spike["nonfinite"] else number(spike["peak"])
        rows.append([str(spike["step"]), where, suspects, peak, number(spike["usual"])])
    return _table(["Step", "First in", "Suspects in its batch"], ["Reached", "Usual"], rows)


def peaks_table(peaks: Sequence[tuple[str, str, PeakFigures]]) -> Table:
    """Tabulate entries of `peaks_of`: each tensor's largest value against its median."""
    rows = []
    for layer, role, peak in peaks:
        source = MISSING if peak["index"] is None else input_name(peak)
        sizes = map(figure, (peak["value"], peak["median"], peak["ratio"]))
        place = position_text(peak) or MISSING, str(peak["channel"])
        rows.append([f"{layer_name(layer)} {role}", source, *place, *sizes])
    figures = ["Position", "Channel", "Largest", "Median |x|", "Ratio"]
    return _table(["Tensor", "In"], figures, rows)


def thresholds_table(effects: Sequence[ThresholdEffect], chosen: float) -> Table:
    """Tabulate what each threshold would drop and change, and shade the chosen one."""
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
    """Work out each threshold's effect over the inputs of all layers together."""
    layers = [layer for layer in layers_with_input(record) if layer["values"]]
    sizes = [layer["values"] for layer in layers]
    pooled: list[ThresholdEffect] = []
    for first in layers[0]["thresholds"] if layers else []:
        rows = [at_threshold(layer, first["threshold"]) for layer in layers]
        pooled.append(
            {
                **first,
                "tail_fraction": statistics.fmean([row["tail_fraction"] for row in rows], sizes),
                "mean_shift": largest(row["mean_shift"] for row in rows),
                "std_ratio": statistics.median(row["std_ratio"] or 0 for row in rows),
                "worst_std_ratio": min(row["worst_std_ratio"] or 0 for row in rows),
            }
        )
    return pooled


def formats_table(record: Record) -> Table:
    """Tabulate each format at its worst tensor, for activations and for gradients."""
    rows: list[list[Cell | str]] = []
    above = None
    for (kind, format), named_fits in fits_of(record).items():
        fits = [fit for _, fit in named_fits]
        verdicts = [_verdict(worst_verdict(named_fits, scaled=scaled)) for scaled in (False, True)]
        overflowing = sum(fit["overflow"] > 0 or fit["verdict"] == "overflows" for fit in fits)
        figures = (
            f"{overflowing} of {len(fits)}",
            percent(max(fit["underflow"] for fit in fits)),
            _lowest_decibels(fit["snr_db"] for fit in fits),
            percent(largest(fit["scaled_underflow"] for fit in fits)),
            _lowest_decibels(fit["best_snr_db"] for fit in fits),
        )
        rows.append(["" if kind == above else kind, format, *verdicts, *figures])
        above = kind
    names = ["Tensors", "Format", "Without a scale", "With a scale for each"]
    unscaled = "Overflow in", "Most underflow", "Lowest SNR, dB"
    return _table(names, [*unscaled, "With scales, most underflow", "With best scales, dB"], rows)


def fits_table(layer: Layer) -> Table:
    """Tabulate how each of one layer's tensors fits each format."""
    rows: list[list[Cell | str]] = []
    for role, tensor in tensors_of(layer).items():
        for index, (format, fit) in enumerate(tensor["formats"].items()):
            verdicts = _verdict(fit["verdict"]), _verdict(fit["scaled_verdict"])
            figures: tuple[Cell | str, ...] = (
                Cell(percent(fit["overflow"]), "best" * bool(fit["overflow"])),
                *map(percent, (fit["underflow"], fit["subnormal"])),
                _lowest_decibels([fit["snr_db"]]),
                f"{fit['values_used']:,} of {fit['values_available']:,}",
                Markup("2<sup>{}</sup>").format(math.frexp(fit["best_scale"])[1] - 1),
                _lowest_decibels([fit["best_snr_db"]]),
            )
            rows.append(["" if index else role, format, *verdicts, *figures])
    unscaled = "Overflow", "Underflow", "Subnormal", "SNR, dB", "Values used"
    names = ["Tensor", "Format", "Without a scale", "With a scale"]
    return _table(names, [*unscaled, "Best scale", "SNR there, dB"], rows)


def _table(names: list[str], figures: list[str], rows: Iterable[Iterable[Cell | str]]) -> Table:
    """Build a table of left-aligned columns, then numeric ones, from cells or plain strings."""
    cells = [[each if isinstance(each, Cell) else Cell(each) for each in row] for row in rows]
    return Table("", [*map(Cell, names), *map(numeric, figures)], cells)


def _verdict(verdict: FitVerdict) -> Cell:
    return Cell(verdict, tag="good" if verdict == "fits" else "plain")


def _lowest_decibels(ratios: Iterable[float | None]) -> str:
    lossy = [ratio for ratio in ratios if ratio is not None]
    return number(min(lossy), ".1f") if lossy else "exact"
