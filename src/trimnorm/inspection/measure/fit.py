"""How each number format fits a tensor, worked out from its counts of bit patterns."""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch

from trimnorm.errors import UserError
from trimnorm.formats import Format, get_format, round_to
from trimnorm.inspection.measure.passes import BitCounts
from trimnorm.inspection.measure.passes.definition import WIDE_FORMATS
from trimnorm.inspection.record import FormatFigures, FormatFit

_PER_BINADE = 128  # patterns
_FINITE = 255 * _PER_BINADE  # patterns of one sign
_REACH = 330  # exponents that a scaled float32 can have, either side of zero
_GOOD_ENOUGH = 10 ** (0.1 / 10)  # scales within 0.1 dB of the best count as equal

# An even pattern is one value; an odd one is the open interval between its neighbours.
_SIZES = (np.arange(_FINITE, dtype=np.int32) << 16).view(np.float32).astype(np.float64)
_MANTISSAS = 1 + np.arange(_PER_BINADE) / _PER_BINADE


def checked_formats(names: Iterable[str]) -> tuple[Format, ...]:
    formats = tuple(get_format(name) for name in ([names] if isinstance(names, str) else names))
    for each in formats:
        narrow = each.signed and each.mantissa_bits <= 5 and each.exponent_bits <= 8
        if not narrow and each.name not in WIDE_FORMATS:
            raise UserError(
                f"the inspector cannot fit {each.name}; it takes float16, bfloat16, and signed "
                "formats of at most 8 exponent and 5 mantissa bits. formats.round_to takes any"
            )
    return formats


def summarise_fit(counts: BitCounts, formats: Iterable[Format]) -> FormatFigures:
    signed = counts.patterns.reshape(2, -1)[:, :_FINITE]
    sizes = signed.sum(0)
    total, zeros = max(int(sizes.sum()), 1), int(sizes[0])
    sizes[0] = 0
    present = np.flatnonzero(sizes)
    first, last = (present[[0, -1]] // _PER_BINADE).tolist() if present.size else (127, 126)
    binades = sizes.reshape(-1, _PER_BINADE)[first : last + 1].astype(np.float64)
    exponents = np.arange(first, last + 1) - 127
    weights, values = sizes[present], _SIZES[present]
    signal = float(weights @ values**2)

    fits: dict[str, FormatFit] = {}
    for each in formats:
        codes, overflows = _codes(each)
        vanishes = values <= each.smallest_subnormal / 2
        noise, best_power, best_noise = _noise_by_scale(binades, exponents, each)
        if each.name in WIDE_FORMATS:
            row = list(WIDE_FORMATS).index(each.name)
            overflow, noise = counts.wide_overflow[row], counts.wide_noise[row]
            seen = counts.wide_seen[row].reshape(2, -1)[:, :-1]  # the last code is NaN
        else:
            overflow = weights[overflows[present]].sum()
            seen = np.zeros((2, codes[-1] + 1), np.bool_)
            for sign in (0, 1):
                seen[sign, codes[present[signed[sign, present] > 0]]] = True
        has_zero = bool(zeros or seen[:, 0].any())
        fits[each.name] = {
            "overflow": int(overflow) / total,
            "underflow": int(weights[vanishes].sum()) / total,
            "subnormal": int(weights[~vanishes & (values < each.smallest_normal)].sum()) / total,
            "snr_db": _decibels(signal, noise),
            "values_used": int(np.count_nonzero(seen[:, 1:])) + has_zero,
            "values_available": each.finite_values,
            "best_scale": 2.0**best_power,
            "best_snr_db": _decibels(signal, best_noise if best_power else noise),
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


def _decibels(signal: float, noise: float) -> float | None:
    """None where rounding loses nothing."""
    return 10 * math.log10(signal / noise) if noise > 0 and signal > 0 else None


@cache
def _codes(target: Format) -> tuple[np.ndarray, np.ndarray]:
    """For each pattern: the rank of the value it rounds to, and whether it overflows."""
    sizes = torch.from_numpy(_SIZES)
    _, codes = np.unique(round_to(sizes, target, saturate=True).numpy(), return_inverse=True)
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
    width = 2 / _PER_BINADE
    spacing = 2.0 ** (np.maximum(target.min_exponent - exponents, 0) - target.mantissa_bits)
    finer = (spacing <= width) & (values <= target.largest)
    errors[:, 1::2] = np.where(finer, spacing**2 / 12, errors + width**2 / 12)[:, 1::2]
    return errors


def _noise_by_scale(
    binades: np.ndarray, exponents: np.ndarray, target: Format
) -> tuple[float, int, float]:
    """The noise unscaled, the best power of two to multiply by, and the noise there.

    Scaling only moves a value to another row of the table of errors.
    """
    if not exponents.size:
        return 0.0, 0, 0.0
    errors = _squared_errors(target)
    energy = binades * 4.0 ** exponents[:, None]
    rows = exponents + _REACH
    unscaled = float((energy * errors[rows]).sum())

    # Around the scale that puts the largest value in the format's top binade.
    powers = target.max_exponent - exponents[-1] + np.arange(-40, 9)
    products = energy @ errors[rows[0] + powers[0] : rows[-1] + powers[-1] + 1].T
    binade = np.arange(len(rows))[:, None]
    noises = np.append(products[binade, binade + np.arange(len(powers))].sum(0), unscaled)
    powers = np.append(powers, 0)
    equals = np.flatnonzero(noises <= noises.min() * _GOOD_ENOUGH)
    best = equals[np.abs(powers[equals]).argmin()]
    return unscaled, int(powers[best]), float(noises[best])
