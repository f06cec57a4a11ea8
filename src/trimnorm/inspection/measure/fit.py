"""Work out how each number format fits a tensor, from its counts of bit patterns."""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch

from trimnorm.errors import UserError
from trimnorm.formats import Format, get_format, round_to
from trimnorm.inspection.measure.passes.reference import (
    FINITE_PATTERNS,
    HALF_FORMATS,
    PATTERN_SIZES,
    PATTERNS_PER_BINADE,
    BitCounts,
)
from trimnorm.inspection.record import FormatFigures, FormatFit

_EXPONENT_REACH = 330  # of a scaled float32, on either side of zero
_GOOD_ENOUGH = 10 ** (0.1 / 10)  # scales within 0.1 dB of the best count as equal
_LARGEST = torch.finfo(torch.float32).max


def checked_formats(names: Iterable[str]) -> tuple[Format, ...]:
    """Look up formats by name, and refuse those whose fit the bit patterns do not determine."""
    formats = tuple(get_format(name) for name in ([names] if isinstance(names, str) else names))
    for each in formats:
        narrow = each.signed and each.mantissa_bits <= 5 and each.exponent_bits <= 8
        if not (narrow or each.name in HALF_FORMATS or each.name == "int8"):
            raise UserError(
                f"the inspector cannot fit {each.name}; it takes int8, int4, float16, bfloat16, "
                "and signed formats of at most 8 exponent and 5 mantissa bits. formats.round_to "
                "takes any"
            )
    return formats


def summarise_fit(
    counts: BitCounts, live: np.ndarray, peak: float, formats: Iterable[Format]
) -> FormatFigures:
    """Work out what rounding to each format would do to a tensor. The verdicts come later.

    Args:
        counts: Of all the tensor's values.
        live: `counts.sizes()` without the dead channels. Only these values count as underflow.
        peak: The largest |value|.
        formats: From `checked_formats`.
    """
    signed, sizes = counts.patterns.reshape(2, -1)[:, :FINITE_PATTERNS], counts.sizes()
    zeros = int(signed[:, 0].sum())
    total = max(zeros + int(sizes.sum()), 1)
    present = np.flatnonzero(sizes)
    first, last = (present[[0, -1]] // PATTERNS_PER_BINADE).tolist() if present.size else (127, 126)
    binades = sizes.reshape(-1, PATTERNS_PER_BINADE)[first : last + 1].astype(np.float64)
    exponents = np.arange(first, last + 1) - 127
    weights, live, values = sizes[present], live[present], PATTERN_SIZES[present]
    signal = float(weights @ values**2)

    def decibels(noise: float) -> float | None:
        return 10 * math.log10(signal / noise) if noise > 0 and signal > 0 else None

    fits: dict[str, FormatFit] = {}
    for each in formats:
        noises = _noise_by_power(binades, exponents, each)
        good_enough = min(noises.values()) * _GOOD_ENOUGH
        best_power = min((power for power in noises if noises[power] <= good_enough), key=abs)

        # `seen` marks the format's values that occur: a row for each sign, in order of size.
        if each.name in HALF_FORMATS:
            row = list(HALF_FORMATS).index(each.name)
            overflow, noises[0] = counts.half_overflow[row], counts.half_noise[row]
            seen = counts.half_seen[row].reshape(2, -1)[:, :-1]  # the last code is NaN
        else:
            codes, overflows = _codes(each)
            overflow = weights[overflows[present]].sum()
            seen = np.zeros((2, codes[-1] + 1), np.bool_)
            for sign in (0, 1):
                seen[sign, codes[present[signed[sign, present] > 0]]] = True
        if each.name == "int8":  # from 64 up a pattern spans two integers, so float16's decide
            halves = np.flatnonzero(counts.half_seen[0]).astype(np.uint16).view(np.float16)
            halves = halves[np.abs(halves) > 64]
            seen[:, 65:] = False
            seen[(halves < 0).astype(int), np.abs(halves).round().clip(max=127).astype(int)] = True

        # The scale is the largest power of two that keeps the peak in range. It is never worse
        # than no scale, where that overflows nothing.
        mantissa, exponent = math.frexp(min(peak, _LARGEST))
        top_mantissa, top_exponent = math.frexp(each.largest)
        power = top_exponent - exponent - (mantissa > top_mantissa)
        power = power if overflow else max(power, 0)
        scaled_noise = min(noises.get(power, 0), math.inf if overflow else noises[0])

        vanishes = values <= each.smallest_subnormal / 2
        vanishes_scaled = values <= math.ldexp(each.smallest_subnormal, -power - 1)
        subnormal = ~vanishes & (values < each.smallest_normal) & (not each.is_integer)
        fits[each.name] = {
            "overflow": int(overflow) / total,
            "underflow": int(live[vanishes].sum()) / total,
            "subnormal": int(weights[subnormal].sum()) / total,
            "snr_db": decibels(noises[0]),
            "values_used": int(np.count_nonzero(seen[:, 1:])) + bool(zeros or seen[:, 0].any()),
            "values_available": each.finite_values,
            "best_scale": 2.0**best_power,
            "best_snr_db": decibels(noises[best_power]),
            "verdict": "unknown",
            "scaled_underflow": int(live[vanishes_scaled].sum()) / total,
            "scaled_snr_db": decibels(scaled_noise),
            "scaled_verdict": "unknown",
        }
    return {
        "zero_fraction": zeros / total,
        "exponent_histogram": {
            "start": first - 127,
            "step": 1,
            "counts": binades.sum(1).astype(np.int64).tolist(),
        },
        "formats": fits,
    }


@cache
def _codes(target: Format) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each pattern, the rank of the value it rounds to, and whether it overflows."""
    sizes = torch.from_numpy(PATTERN_SIZES)
    _, codes = np.unique(round_to(sizes, target, saturate=True).numpy(), return_inverse=True)
    if target.is_integer:
        return codes, sizes.numpy() > target.largest
    more_range = Format("", target.exponent_bits + 1, target.mantissa_bits, target.bias)
    return codes, round_to(sizes, more_range).numpy() > target.largest


@cache
def _squared_errors(target: Format) -> np.ndarray:
    """Tabulate the mean squared error of each pattern at each exponent, in units of its binade."""
    exponents = np.arange(-_EXPONENT_REACH, _EXPONENT_REACH)[:, None]
    values = (1 + np.arange(PATTERNS_PER_BINADE) / PATTERNS_PER_BINADE) * 2.0**exponents
    rounded = round_to(torch.from_numpy(values), target, saturate=True).numpy()
    errors = ((rounded - values) / 2.0**exponents) ** 2
    # An odd pattern is an interval, whose values count as evenly spread.
    width = 2 / PATTERNS_PER_BINADE
    spacing = 2.0 ** (np.maximum(target.min_exponent - exponents, 0) - target.mantissa_bits)
    finer = (spacing <= width) & (values <= target.largest)
    errors[:, 1::2] = np.where(finer, spacing**2 / 12, errors + width**2 / 12)[:, 1::2]
    return errors


def _noise_by_power(binades: np.ndarray, exponents: np.ndarray, target: Format) -> dict[int, float]:
    """Return the sum of squared errors under a scale of 2^power, for 0 and each power worth trying.

    `binades` has a row of pattern counts for each of `exponents`. A scale only moves a value to
    another row of the table of errors.
    """
    if not exponents.size:
        return {0: 0.0}
    errors = _squared_errors(target)
    energy = binades * 4.0 ** exponents[:, None]
    rows = exponents + _EXPONENT_REACH
    unscaled = float((energy * errors[rows]).sum())

    # Around the scale that puts the largest value in the format's top binade.
    powers = target.max_exponent - exponents[-1] + np.arange(-40, 9)
    products = energy @ errors[rows[0] + powers[0] : rows[-1] + powers[-1] + 1].T
    binade = np.arange(len(rows))[:, None]
    noises = products[binade, binade + np.arange(len(powers))].sum(0)
    return dict(zip(powers.tolist(), noises.tolist(), strict=True)) | {0: unscaled}
