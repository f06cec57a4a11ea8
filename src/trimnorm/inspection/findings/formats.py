"""Each format's verdict on each tensor, and the findings, which only put those into words.

On like terms, a format that contains another passes every test here that the other passes.
"""

from collections.abc import Iterator
from typing import Any

from trimnorm.formats import get_format
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.record import (
    Finding,
    FitVerdict,
    FormatFit,
    Level,
    Record,
    fits_of,
    largest,
    layers_with_input,
    tensors_of,
    worst_verdict,
)
from trimnorm.inspection.words import figure, named, percent

MOST_LOST = 0.01  # of a tensor's values, to zero
LEAST_DECIBELS = 20.0
TRY_IT = (
    "trimnorm.simulate runs the model in such a format, and trimnorm.sensitivity ranks the layers "
    "that it harms."
)
# The formats that get a finding, and how its kind starts. The tables have them all.
_TOLD = {
    ("activations", "float16"): "float16",
    ("gradients", "float16"): "float16",
    ("activations", "float8_e4m3fn"): "float8",
    ("activations", "int8"): "int8",
    ("activations", "int4"): "int4",
}
_FAULTS = {
    "overflows": "overflows on {}",
    "loses small values": "loses small {}",
    "too coarse": "is too coarse for some {}",
}

NamedFits = list[tuple[str, FormatFit]]


def add_verdicts(record: Record) -> None:
    highest = _highest_in_any_step(record)
    # An inf or NaN may be the very overflow that the finite values do not show.
    passed: FitVerdict = "unknown" if record["first_nonfinite"] else "fits"
    for layer in record["layers"]:
        for role, tensor in tensors_of(layer).items():
            peak = highest.get((layer["name"], role), 0)
            for name, fit in tensor["formats"].items():
                overflows = fit["overflow"] or peak > get_format(name).largest
                unscaled = _fault(fit["underflow"], fit["snr_db"]) or passed
                fit["verdict"] = "overflows" if overflows else unscaled
                fit["scaled_verdict"] = (
                    _fault(fit["scaled_underflow"], fit["scaled_snr_db"]) or passed
                )


def _fault(underflow: float, decibels: float | None) -> FitVerdict | None:
    if underflow > MOST_LOST:
        return "loses small values"
    return "too coarse" if decibels is not None and decibels < LEAST_DECIBELS else None


def _highest_in_any_step(record: Record) -> dict[tuple[str, str], float]:
    """A watcher has maxima of the steps between its full statistics too."""
    highest: dict[tuple[str, str], float] = {}
    if record["mode"] == "training":
        for timeline in (record["timeline"], *(spike["timeline"] for spike in record["spikes"])):
            for series in timeline["series"]:
                key = series["layer"], series["tensor"]
                highest[key] = max(highest.get(key, 0), largest(series["peak"]) or 0)
    return highest


def formats(record: Record) -> Iterator[Finding]:
    every_fit = fits_of(record)
    for (what, format), prefix in _TOLD.items():
        if not (fits := every_fit.get((what, format))):
            continue
        verdict = worst_verdict(fits, "verdict")
        if verdict == "fits":
            title = f"Without a scale, {format} holds the {what}"
            yield finding(f"{prefix}_fits", "good", title, f"Nothing overflows, {_kept(fits, '')}")
        elif verdict != "unknown":
            # A narrow format is expected to need a scale; what overflows float16 too is a danger.
            in_float16 = worst_verdict(every_fit.get((what, "float16"), []), "verdict")
            level: Level = "warn" if verdict == in_float16 == "overflows" else "note"
            yield _unfit(record, what, format, fits, level)


def _unfit(record: Record, what: str, format: str, fits: NamedFits, level: Level) -> Finding:
    verdict, scaled = worst_verdict(fits, "verdict"), worst_verdict(fits, "scaled_verdict")
    names = _having(fits, "verdict", verdict)
    text = f"In {named(names)}, {_harm(fits, '', verdict, format)}."
    dead = any(layer["dead"] for layer in layers_with_input(record) if layer["name"] in names)
    if dead and (what, verdict) == ("activations", "loses small values"):
        text += " That includes the tiny values of dead channels."
    if scaled in _FAULTS:
        text += (
            f" With a scale for each tensor it {'still ' * (scaled == verdict)}"
            f"{_FAULTS[scaled].format(what)}: in {named(_having(fits, 'scaled_verdict', scaled))}, "
            f"{_harm(fits, 'scaled_', scaled, format)}."
        )
    elif scaled == "fits":
        text += f" With a scale for each tensor it holds them: {_kept(fits, 'scaled_')}"

    if format != "float16":
        kind, action = (
            f"{_TOLD[what, format]}_scale",
            f"Such a format is used with scales. {TRY_IT}",
        )
    elif verdict == "overflows":
        kind, action = "float16_overflow", "Use bfloat16, or keep these layers in float32."
    elif what == "gradients":
        kind = "float16_underflow"
        action = "In float16, train with a GradScaler; these figures are without its scale."
    else:
        kind, action = "float16_underflow", "If they matter, use bfloat16, or scale them up."
    title = f"Without a scale, {format} {_FAULTS[verdict].format(what)}"
    return finding(kind, level, title, text, action, names)


def _having(fits: NamedFits, terms: str, verdict: FitVerdict) -> list[str]:
    return list(dict.fromkeys(name for name, fit in fits if fit.get(terms) == verdict))


def _figures(fits: NamedFits, key: str) -> list[Any]:
    return [value for _, fit in fits if (value := fit.get(key)) is not None]


def _harm(fits: NamedFits, terms: str, verdict: FitVerdict, format: str) -> str:
    if verdict == "overflows":
        return f"some values lie beyond its largest, {figure(get_format(format).largest)}"
    if verdict == "too coarse":
        return f"the signal-to-noise ratio falls to {min(_figures(fits, f'{terms}snr_db')):.1f} dB"
    return f"up to {percent(max(_figures(fits, f'{terms}underflow')))} of the values round to zero"


def _kept(fits: NamedFits, terms: str) -> str:
    ratios = _figures(fits, f"{terms}snr_db")
    noise = (
        f"the lowest signal-to-noise ratio is {min(ratios):.1f} dB" if ratios else "all is exact"
    )
    return f"at most {MOST_LOST:.0%} of any tensor rounds to zero, and {noise}."
