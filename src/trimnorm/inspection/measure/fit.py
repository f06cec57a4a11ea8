"""How each number format fits a tensor, worked out from its counts of bit patterns."""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch

from trimnorm.errors import UserError
from trimnorm.formats import Format, get_format, round_to
from trimnorm.formats.catalog import INTEGER_FORMATS
from trimnorm.inspection.measure.passes import BitCounts
from trimnorm.inspection.measure.passes.definition import (
    FINITE_PATTERNS,
    PATTERN_SIZES,
    PATTERNS_PER_BINADE,
    WIDE_FORMATS,
)
from trimnorm.inspection.record import FormatFigures, FormatFit

_REACH = 330  # exponents that a scaled float32 can have, either side of zero
_GOOD_ENOUGH = 10 ** (0.1 / 10)  # scales within 0.1 dB of the best count as equal
_LARGEST = torch.finfo(torch.float32).max
_MANTISSAS = 1 + np.arange(PATTERNS_PER_BINADE) / PATTERNS_PER_BINADE


def checked_formats(names: Iterable[str]) -> tuple[Format, ...]:
    formats = tuple(get_format(name) for name in ([names] if isinstance(names, str) else names))
    for each in formats:
        narrow = each.signed and each.mantissa_bits <= 5 and each.exponent_bits <= 8
        if not (narrow or each.name in WIDE_FORMATS or each.name in INTEGER_FORMATS):
            raise UserError(
                f"the inspector cannot fit {each.name}; it takes int8, int4, float16, bfloat16, "
                "and signed formats of at most 8 exponent and 5 mantissa bits. formats.round_to "
                "takes any"
            )
    return formats


def summarise_fit(counts: BitCounts, peak: float, formats: Iterable[Format]) -> FormatFigures:
    """`peak` is the largest |value|."""
    signed = counts.patterns.reshape(2, -1)[:, :FINITE_PATTERNS]
    sizes = signed.sum(0)
    total, zeros = max(int(sizes.sum()), 1), int(sizes[0])
    sizes[0] = 0
    present = np.flatnonzero(sizes)
    first, last = (present[[0, -1]] // PATTERNS_PER_BINADE).tolist() if present.size else (127, 126)
    binades = sizes.reshape(-1, PATTERNS_PER_BINADE)[first : last + 1].astype(np.float64)
    exponents = np.arange(first, last + 1) - 127
    weights, values = sizes[present], PATTERN_SIZES[present]
    del sizes  # the largest array here, and mostly zeros
    signal = float(weights @ values**2)

    fits: dict[str, FormatFit] = {}
    for each in formats:
        codes, overflows = _codes(each)
        vanishes = values <= each.smallest_subnormal / 2
        noises = _noise_by_power(binades, exponents, each)
        noise, best_power = noises[0], _best_power(noises)
        if each.name in WIDE_FORMATS:
            row = list(WIDE_FORMATS).index(each.name)
            overflow, noise = counts.wide_overflow[row], counts.wide_noise[row]
            seen = counts.wide_seen[row].reshape(2, -1)[:, :-1]  # the last code is NaN
        else:
            overflow = weights[overflows[present]].sum()
            seen = np.zeros((2, codes[-1] + 1), np.bool_)
            for sign in (0, 1):
                seen[sign, codes[present[signed[sign, present] > 0]]] = True
            if each.name == "int8":
                seen = _integers_seen(counts, seen)
        # As far up as the peak allows, and never worse than no scale, where that overflows nothing.
        power = _power_to_fill(min(peak, _LARGEST), each)
        power = power if overflow else max(power, 0)
        lost = values <= math.ldexp(each.smallest_subnormal, -power - 1)
        subnormal = ~vanishes & (values < each.smallest_normal) & (not each.is_integer)
        noises[0] = noise
        scaled_noise = min(noises.get(power, 0), math.inf if overflow else noise)
        has_zero = bool(zeros or seen[:, 0].any())
        fits[each.name] = {
            "overflow": int(overflow) / total,
            "underflow": int(weights[vanishes].sum()) / total,
            "subnormal": int(weights[subnormal].sum()) / total,
            "snr_db": _decibels(signal, noise),
            "values_used": int(np.count_nonzero(seen[:, 1:])) + has_zero,
            "values_available": each.finite_values,
            "best_scale": 2.0**best_power,
            "best_snr_db": _decibels(signal, noises[best_power]),
            "scaled_underflow": int(weights[lost].sum()) / total,
            "scaled_snr_db": _decibels(signal, scaled_noise),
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


def _power_to_fill(peak: float, target: Format) -> int:
    """The largest power of two by which `peak` stays within the format."""
    (mantissa, exponent), (top_mantissa, top) = math.frexp(peak), math.frexp(target.largest)
    return top - exponent - (mantissa > top_mantissa)


def _integers_seen(counts: BitCounts, seen: np.ndarray) -> np.ndarray:
    """From 64 up, a pattern spans two integers; there the values seen in float16 decide."""
    halves = np.flatnonzero(counts.wide_seen[0]).astype(np.uint16).view(np.float16)
    halves = halves[np.abs(halves) > 64]
    seen[:, 65:] = False
    seen[(halves < 0).astype(int), np.abs(halves).round().clip(max=127).astype(int)] = True
    return seen


def _decibels(signal: float, noise: float) -> float | None:
    """None where rounding loses nothing."""
    return 10 * math.log10(signal / noise) if noise > 0 and signal > 0 else None


@cache
def _codes(target: Format) -> tuple[np.ndarray, np.ndarray]:
    """For each pattern: the rank of the value it rounds to, and whether it overflows."""
    sizes = torch.from_numpy(PATTERN_SIZES)
    _, codes = np.unique(round_to(sizes, target, saturate=True).numpy(), return_inverse=True)
    if target.is_integer:
        return codes, sizes.numpy() > target.largest
    roomier = Format("", target.exponent_bits + 1, target.mantissa_bits, target.bias)
    return codes, round_to(sizes, roomier).numpy() > target.largest


@cache
def _squared_errors(target: Format) -> np.ndarray:
    """The mean squared error of each pattern at each exponent, in units of its binade."""
    exponents = np.arange(-_REACH, _REACH)[:, None]
    values = _MANTISSAS * 2.0**exponents
    rounded = round_to(torch.from_numpy(values), target, saturate=True).numpy()
    errors = ((rounded - values) / 2.0**exponents) ** 2
    # Take the values of an interval as evenly spread over it.
    width = 2 / PATTERNS_PER_BINADE
    spacing = 2.0 ** (np.maximum(target.min_exponent - exponents, 0) - target.mantissa_bits)
    finer = (spacing <= width) & (values <= target.largest)
    errors[:, 1::2] = np.where(finer, spacing**2 / 12, errors + width**2 / 12)[:, 1::2]
    return errors


def _noise_by_power(binades: np.ndarray, exponents: np.ndarray, target: Format) -> dict[int, float]:
    """The noise after multiplying by a power of two, for 0 and for those worth trying.

    Scaling only moves a value to another row of the table of errors.
    """
    if not exponents.size:
        return {0: 0.0}
    errors = _squared_errors(target)
    energy = binades * 4.0 ** exponents[:, None]
    rows = exponents + _REACH
    unscaled = float((energy * errors[rows]).sum())

    # Around the scale that puts the largest value in the format's top binade.
    powers = target.max_exponent - exponents[-1] + np.arange(-40, 9)
    products = energy @ errors[rows[0] + powers[0] : rows[-1] + powers[-1] + 1].T
    binade = np.arange(len(rows))[:, None]
    noises = products[binade, binade + np.arange(len(powers))].sum(0)
    return dict(zip(powers.tolist(), noises.tolist(), strict=True)) | {0: unscaled}


def _best_power(noises: dict[int, float]) -> int:
    good_enough = min(noises.values()) * _GOOD_ENOUGH
    return min((power for power, noise in noises.items() if noise <= good_enough), key=abs)
