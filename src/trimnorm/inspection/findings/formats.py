"""Each number format's verdict on each tensor, and the findings about narrow formats.

On like terms, a format that contains another passes every test here that the other passes.
"""

from collections.abc import Iterator, Sequence

from trimnorm.common.words import count
from trimnorm.formats import get_format
from trimnorm.inspection.findings.suspects import unguarded_reasons
from trimnorm.inspection.record import (
    Finding,
    FitVerdict,
    FormatFit,
    Level,
    Record,
    finding,
    fits_of,
    largest,
    peaks_of,
    tensors_of,
    worst_verdict,
)
from trimnorm.inspection.words import figure, layer_names, peak_place, percent, tensor_name

MOST_LOST = 0.01  # of a tensor's values, to zero
LEAST_DECIBELS = 20.0
MASSIVE = 2 * 127  # times the median, which int8 then rounds to zero if it is to keep the peak
_SIMULATE = (
    "trimnorm.simulate shows what a format costs the model, and trimnorm.sensitivity finds the "
    "layers to keep in full precision."
)
# The formats that get a finding, and how its kind starts. The page's tables have them all.
_REPORTED = {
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


def add_verdicts(record: Record) -> None:
    """Fill in each fit's `verdict` and `scaled_verdict`."""
    # A watcher has the maxima of the steps between its full statistics too.
    highest: dict[tuple[str, str], float] = {}
    if record["mode"] == "training":
        for timeline in (record["timeline"], *(spike["timeline"] for spike in record["spikes"])):
            for series in timeline["series"]:
                key = series["layer"], series["tensor"]
                highest[key] = max(highest.get(key, 0), largest(series["peak"]) or 0)

    def verdict(underflow: float | None, decibels: float | None) -> FitVerdict:
        if (underflow or 0) > MOST_LOST:
            return "loses small values"
        if decibels is not None and decibels < LEAST_DECIBELS:
            return "too coarse"
        # An inf or NaN may be the very overflow that the finite values do not show.
        return "unknown" if record["first_nonfinite"] else "fits"

    for layer in record["layers"]:
        for role, tensor in tensors_of(layer).items():
            peak = highest.get((layer["name"], role), 0)
            for name, fit in tensor["formats"].items():
                fit["verdict"] = verdict(fit["underflow"], fit["snr_db"])
                fit["scaled_verdict"] = verdict(fit["scaled_underflow"], fit["scaled_snr_db"])
                if fit["overflow"] or peak > get_format(name).largest:
                    fit["verdict"] = "overflows"


def format_fits(record: Record) -> Iterator[Finding]:
    """Put the verdicts on the best-known formats into words."""
    every_fit = fits_of(record)
    for (what, format), prefix in _REPORTED.items():
        fits = every_fit.get((what, format), [])
        verdict, scaled = worst_verdict(fits, scaled=False), worst_verdict(fits, scaled=True)
        if verdict == "unknown":
            continue
        evidence, names = _evidence(fits, format, scaled=False)
        if verdict == "fits":
            title = f"Without a scale, {format} holds the {what}"
            yield finding(f"{prefix}_fits", "good", title, f"Nothing overflows, {evidence}.")
            continue

        scaled_evidence, _ = _evidence(fits, format, scaled=True)
        text = f"{evidence[0].upper()}{evidence[1:]}."
        if scaled == "fits":
            text += f" With a scale for each tensor it holds them: {scaled_evidence}."
        elif scaled != "unknown":
            fault = "still " * (scaled == verdict) + _FAULTS[scaled].format(what)
            text += f" With a scale for each tensor it {fault}: {scaled_evidence}."

        # A narrow format is expected to need a scale, so only float16's faults call for action.
        kind, action = "float16_underflow", ""
        if format != "float16":
            kind, text = f"{prefix}_scale", f"{text} Such a format is used with scales. {_SIMULATE}"
        elif verdict == "overflows":
            kind, action = "float16_overflow", "Use bfloat16, or keep these layers in float32."
        elif what == "gradients":
            text += " That is usual, and a GradScaler prevents it; these figures are unscaled."
        else:
            action = "If you run in float16 and they matter, use bfloat16, or scale them up."
        if "too large" in unguarded_reasons(record):
            text, action = f"{text} The suspects may explain this.", ""
        in_float16 = worst_verdict(every_fit.get((what, "float16"), []), scaled=False)
        level: Level = "warn" if verdict == in_float16 == "overflows" else "note"
        title = f"Without a scale, {format} {_FAULTS[verdict].format(what)}"
        yield finding(kind, level, title, text, action=action, layers=names)


def _evidence(
    fits: Sequence[tuple[str, FormatFit]], format: str, *, scaled: bool
) -> tuple[str, list[str]]:
    """Return a clause that backs the worst verdict among `fits`, and the layers that got it."""
    verdict = worst_verdict(fits, scaled=scaled)
    worst = (name for name, fit in fits if worst_verdict([(name, fit)], scaled=scaled) == verdict)
    names = list(dict.fromkeys(worst))
    lost = largest(fit["scaled_underflow"] if scaled else fit["underflow"] for _, fit in fits)
    ratios = [fit["scaled_snr_db"] if scaled else fit["snr_db"] for _, fit in fits]
    lowest = min((ratio for ratio in ratios if ratio is not None), default=None)
    noise = "all is exact" if lowest is None else f"the signal-to-noise ratio is {lowest:.1f} dB"
    noise += " at worst" * (lowest is not None)
    if verdict == "overflows":
        harm = f"some values lie beyond its largest, {figure(get_format(format).largest)}"
    elif verdict == "loses small values":
        harm = f"up to {percent(lost)} of the values round to zero"
    elif verdict == "too coarse":
        harm = noise
    else:
        return f"at most {MOST_LOST:.0%} of any tensor rounds to zero, and {noise}", names
    return f"in {layer_names(names)}, {harm}", names


def massive_values(record: Record) -> Iterator[Finding]:
    """Report values that dwarf the rest of their tensor, which z does not show."""
    peaks = peaks_of(record)
    found = [each for each in peaks if (each[2]["ratio"] or 0) > MASSIVE]
    if not found or "too large" in unguarded_reasons(record):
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
        where = tensor_name(other, other_role)
        text += f" Such values reach {figure(highest['value'])}, in {where}."
    text += (
        f" In {len(found)} of {count(len(peaks), 'tensor')}, one int8 scale must either clip the "
        "largest value or round half of the values to zero."
    )
    action = f"This matters only if you quantise. Then try trimnorm.smooth; {_SIMULATE}"
    layers = dict.fromkeys(name for name, _, _ in found)
    yield finding("massive_values", "note", title, text, action=action, layers=layers)
