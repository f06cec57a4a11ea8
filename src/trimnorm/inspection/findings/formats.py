"""Findings about number formats."""

import math
from collections.abc import Iterator

from trimnorm.formats import FORMATS
from trimnorm.inspection.findings.finding import Finding, Record
from trimnorm.inspection.reporting.words import largest, named, percent, tensors_of


def _fits(record: Record, format: str, gradients: bool) -> list[tuple[str, Record]]:
    return [
        (layer["name"], tensor["formats"][format])
        for layer in record["layers"]
        for role, tensor in tensors_of(layer).items()
        if role.startswith("gradient") == gradients and format in tensor["formats"]
    ]


def _past_largest(record: Record, format: str, gradients: bool) -> list[str]:
    """The layers whose maximum went beyond the format in some step, fully sampled or not."""
    if record["mode"] != "training":
        return []
    return [
        series["layer"]
        for timeline in (record["timeline"], *(spike["timeline"] for spike in record["spikes"]))
        for series in timeline["series"]
        if series["tensor"].startswith("gradient") == gradients
        and (largest(series["peak"]) or 0) > FORMATS[format].largest
    ]


def float16(record: Record) -> Iterator[Finding]:
    for what in ("activations", "gradients"):
        fits = _fits(record, "float16", what == "gradients")
        if not fits:
            continue
        over = [name for name, fit in fits if fit["overflow"]]
        over = list(dict.fromkeys(over + _past_largest(record, "float16", what == "gradients")))
        under = list(dict.fromkeys(name for name, fit in fits if fit["underflow"] > 0.01))
        if over:
            text = f"In {named(over)}, some values lie beyond its largest, 65504."
            action = "Use bfloat16, or keep these layers in float32."
            yield Finding(
                "float16_overflow", "warn", f"float16 overflows on {what}", text, action, over
            )
        elif under:
            most = percent(max(fit["underflow"] for _, fit in fits))
            text = f"In {named(under)}, up to {most} of the values would round to zero."
            action = "If they matter, use bfloat16, or scale them up."
            if what == "gradients":
                action = "In float16, train with a GradScaler; these figures are without its scale."
            elif any(layer.get("dead") for layer in record["layers"] if layer["name"] in under):
                text += " That includes the tiny values of dead channels."
            yield Finding(
                "float16_underflow", "note", f"float16 loses small {what}", text, action, under
            )
        elif not record["first_nonfinite"]:
            text = "Nothing watched overflows, and under 1% of any tensor rounds to zero."
            yield Finding("float16_fits", "good", f"float16 holds the {what}", text, "")


def float8(record: Record) -> Iterator[Finding]:
    fits = [(name, fit) for name, fit in _fits(record, "float8_e4m3fn", False) if fit["snr_db"]]
    if not fits:
        return
    unscaled = min(fit["snr_db"] for _, fit in fits)
    scaled = min(fit["best_snr_db"] or math.inf for _, fit in fits)
    wanting = [
        name
        for name, fit in fits
        if fit["overflow"] or (fit["best_snr_db"] or math.inf) > fit["snr_db"] + 3
    ] + _past_largest(record, "float8_e4m3fn", False)
    text = f"Unscaled, the worst activation keeps a signal-to-noise ratio of {unscaled:.1f} dB."
    if not wanting:
        if not record["first_nonfinite"]:
            yield Finding("float8_fits", "good", "float8_e4m3fn needs no scaling", text, "")
        return
    names = list(dict.fromkeys(wanting))
    text += f" In {named(names)}, values overflow or lose over 3 dB to the format's range."
    text += f" With the best scales the worst keeps {scaled:.1f} dB." if scaled < math.inf else ""
    action = "If you use it, multiply each tensor by its best scale first, and saturate."
    yield Finding("float8_scale", "note", "float8_e4m3fn needs scaling", text, action, names)
