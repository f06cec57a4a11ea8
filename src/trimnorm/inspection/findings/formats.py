"""Findings about number formats."""

import math
from collections.abc import Iterator

from trimnorm.formats import FORMATS
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.record import Finding, Record, fits_of, kind_of, largest, layers_with_input
from trimnorm.inspection.words import named, percent


def _past_largest(record: Record, format: str, kind: str) -> list[str]:
    """The layers whose maximum went beyond the format in some step, fully sampled or not."""
    if record["mode"] != "training":
        return []
    return [
        series["layer"]
        for timeline in (record["timeline"], *(spike["timeline"] for spike in record["spikes"]))
        for series in timeline["series"]
        if kind_of(series["tensor"]) == kind
        and (largest(series["peak"]) or 0) > FORMATS[format].largest
    ]


def float16(record: Record) -> Iterator[Finding]:
    for what in ("activations", "gradients"):
        fits = fits_of(record).get((what, "float16"))
        if not fits:
            continue
        over = [name for name, fit in fits if fit["overflow"]]
        over = list(dict.fromkeys(over + _past_largest(record, "float16", what)))
        under = list(dict.fromkeys(name for name, fit in fits if fit["underflow"] > 0.01))
        if over:
            text = f"In {named(over)}, some values lie beyond its largest, 65504."
            action = "Use bfloat16, or keep these layers in float32."
            title = f"float16 overflows on {what}"
            yield finding("float16_overflow", "warn", title, text, action, over)
        elif under:
            most = percent(max(fit["underflow"] for _, fit in fits))
            text = f"In {named(under)}, up to {most} of the values would round to zero."
            action = "If they matter, use bfloat16, or scale them up."
            if what == "gradients":
                action = "In float16, train with a GradScaler; these figures are without its scale."
            elif any(x["dead"] for x in layers_with_input(record) if x["name"] in under):
                text += " That includes the tiny values of dead channels."
            title = f"float16 loses small {what}"
            yield finding("float16_underflow", "note", title, text, action, under)
        elif not record["first_nonfinite"]:
            text = "Nothing watched overflows, and under 1% of any tensor rounds to zero."
            yield finding("float16_fits", "good", f"float16 holds the {what}", text)


def float8(record: Record) -> Iterator[Finding]:
    every_fit = fits_of(record).get(("activations", "float8_e4m3fn"), [])
    fits = [(name, snr, fit) for name, fit in every_fit if (snr := fit["snr_db"])]
    if not fits:
        return
    unscaled = min(snr for _, snr, _ in fits)
    scaled = min(fit["best_snr_db"] or math.inf for _, _, fit in fits)
    wanting = [
        name
        for name, snr, fit in fits
        if fit["overflow"] or (fit["best_snr_db"] or math.inf) > snr + 3
    ] + _past_largest(record, "float8_e4m3fn", "activations")
    text = f"Unscaled, the worst activation keeps a signal-to-noise ratio of {unscaled:.1f} dB."
    if not wanting:
        if not record["first_nonfinite"]:
            yield finding("float8_fits", "good", "float8_e4m3fn needs no scaling", text)
        return
    names = list(dict.fromkeys(wanting))
    text += f" In {named(names)}, values overflow or lose over 3 dB to the format's range."
    text += f" With the best scales the worst keeps {scaled:.1f} dB." if scaled < math.inf else ""
    action = "If you use it, multiply each tensor by its best scale first, and saturate."
    yield finding("float8_scale", "note", "float8_e4m3fn needs scaling", text, action, names)
