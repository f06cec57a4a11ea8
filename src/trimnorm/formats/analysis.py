"""How a Gaussian fares when it is rounded to a format: computed, not sampled.

Each value of the format owns a cell, the reals that round to it; the largest owns all beyond.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtr

from trimnorm.errors import UserError
from trimnorm.formats.catalog import Format, get_format

RANGE = 3  # deviations either side of the mean, within which values are counted
SEARCHED = 24  # the best σ is sought from 2⁻²⁴ to 2²⁴
_TAIL = 12.0  # deviations beyond which no mass is left to count
_NARROW = 2.0**-7  # of σ: the density counts as flat across a narrower cell
_LIMIT = 1e100


@dataclass(frozen=True)
class GaussianFit:
    """How well a format holds one Gaussian.

    Attributes:
        values: How many of the format's values lie within mean ± 3σ.
        entropy: The bits that the rounded value carries.
        snr: The variance over the mean squared rounding error, in dB.
    """

    values: int
    entropy: float
    snr: float


@dataclass(frozen=True)
class BestStd:
    """The deviation at which a format holds a Gaussian best.

    Attributes:
        std: That deviation.
        snr: The signal-to-noise ratio there, in dB.
        low: The least deviation that comes within 1 dB of it.
        high: The greatest that does.
    """

    std: float
    snr: float
    low: float
    high: float


def fit_gaussian(format: str | Format, mean: float = 0.0, std: float = 1.0) -> GaussianFit:
    """Compute how a Gaussian fares when it is rounded to the nearest value, saturating.

    Args:
        format: A name that `get_format` knows.
        mean: The Gaussian's mean, which counts as no signal.
        std: Its standard deviation.

    Returns:
        The values in use, the entropy, and the signal-to-noise ratio.

    Examples:
        >>> fit_gaussian("float4_e2m1fn", mean=0, std=2).values
        15
    """
    if not abs(mean) <= _LIMIT:
        raise UserError(f"the mean must be between -{_LIMIT:g} and {_LIMIT:g}, got {mean}")
    if not 1 / _LIMIT <= std <= _LIMIT:
        raise UserError(f"σ must be between {1 / _LIMIT:g} and {_LIMIT:g}, got {std}")
    first, count, below, above = runs = _runs(get_format(format))
    with np.errstate(over="ignore"):  # the widest formats reach float64's own limits
        start, stop = _indices_within(runs, mean - RANGE * std, mean + RANGE * std)
        values = sum(map(int, stop - start))

        # Keep the cells that hold any mass, and go over to units of σ from the mean.
        reach = (mean - _TAIL * std) - above, (mean + _TAIL * std) + below
        start, stop = _indices_within(runs, *reach)
        held = stop > start
        first = (first + start * _spacing(runs) - mean)[held] / std
        count, below, above = (stop - start)[held], below[held] / std, above[held] / std
    narrow = below + above < _NARROW
    parts = [
        kind(first[chosen], count[chosen], below[chosen], above[chosen])
        for kind, chosen in ((_flat_cells, narrow), (_exact_cells, ~narrow))
    ]
    entropy, noise = np.sum(parts, axis=0)
    return GaussianFit(values, max(float(entropy), 0.0), -10 * math.log10(noise) + 0.0)


def best_std(format: str | Format, mean: float = 0.0) -> BestStd:
    """Find the deviation, from 2⁻²⁴ to 2²⁴, at which a format holds a Gaussian best.

    Args:
        format: A name that `get_format` knows.
        mean: The Gaussian's mean.

    Returns:
        The deviation with the highest signal-to-noise ratio, to 1%; of equals, the nearest to 1.

    Examples:
        >>> round(best_std("int8").std)
        32
    """

    def best_of(exponents: np.ndarray) -> tuple[float, np.ndarray]:
        snrs = np.array([fit_gaussian(format, mean, 2.0**exponent).snr for exponent in exponents])
        return min(exponents[snrs >= snrs.max() - 1e-4], key=abs), snrs

    coarse = np.arange(-8 * SEARCHED, 8 * SEARCHED + 1) / 8
    rough, snrs = best_of(coarse)
    best, _ = best_of(np.clip(rough + np.arange(-8, 9) / 64, -SEARCHED, SEARCHED))
    top = fit_gaussian(format, mean, 2.0**best).snr
    near = [best, *coarse[snrs >= top - 1]]
    return BestStd(float(2.0**best), top, float(2.0 ** min(near)), float(2.0 ** max(near)))


@cache
def _runs(format: Format) -> np.ndarray:
    """All values as runs of equal cells: first value, count, and each cell's reach down and up."""
    step = format.smallest_subnormal
    runs = [(step, 2.0**format.mantissa_bits - 1, step / 2, step / 2)]
    for exponent in range(format.min_exponent, format.max_exponent + 1):
        power, before = math.ldexp(1, exponent), step
        step = math.ldexp(1, exponent - format.mantissa_bits)
        top = format.largest if exponent == format.max_exponent else power + (power - step)
        runs.append((power, 1, before / 2, step / 2))
        runs.append((power + step, (top - power) / step, step / 2, step / 2))
    runs = [run for run in runs if run[1]]
    first, count, below, above = runs.pop()
    runs += [(first, count - 1, below, above), (format.largest, 1, below, math.inf)]
    runs = [run for run in runs if run[1]]
    zero = format.smallest_subnormal / 2
    if not format.signed:
        return np.array([(0, 1, math.inf, zero), *runs]).T
    mirrored = [(-a - (n - 1) * 2 * down, n, up, down) for a, n, down, up in runs]
    return np.array([*mirrored, (0, 1, zero, zero), *runs]).T


def _spacing(runs: np.ndarray) -> np.ndarray:
    _, _, below, above = runs
    return np.maximum(2 * np.minimum(below, above), math.ulp(0))


def _indices_within(
    runs: np.ndarray, low: float | np.ndarray, high: float | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each run, the range of its values that lie from `low` to `high`."""
    first, count, _, _ = runs
    start = np.ceil((low - first) / _spacing(runs)).clip(0, count)
    return start, (np.floor((high - first) / _spacing(runs)) + 1).clip(start, count)


def _flat_cells(
    first: np.ndarray, count: np.ndarray, below: np.ndarray, above: np.ndarray
) -> tuple[float, float]:
    """Entropy and noise of whole runs, where a cell of width w at z has the mass w·φ(z)."""
    width = np.maximum(below + above, math.ulp(0))
    low = first - below
    high = low + count * width
    mass = ndtr(high) - ndtr(low)
    second_moment = mass + low * _density(low) - high * _density(high)
    entropy = second_moment / (2 * math.log(2)) + mass * (
        math.log2(2 * math.pi) / 2 - np.log2(width)
    )
    return entropy.sum(), (mass * (below**2 - below * above + above**2) / 3).sum()


def _exact_cells(
    first: np.ndarray, count: np.ndarray, below: np.ndarray, above: np.ndarray
) -> tuple[float, float]:
    """Entropy and noise, integrated cell by cell."""
    repeats = count.astype(int)
    first, below, above = (np.repeat(column, repeats) for column in (first, below, above))
    place = np.arange(len(first)) - np.repeat(repeats.cumsum() - repeats, repeats)
    value = first + place * 2 * np.minimum(below, above)
    low, high = ((value + reach).clip(-3 * _TAIL, 3 * _TAIL) for reach in (-below, above))
    mass = ndtr(high) - ndtr(low)
    value = value.clip(-1e150, 1e150)  # so that its square is finite
    ends = (low - 2 * value) * _density(low) - (high - 2 * value) * _density(high)
    entropy = -(mass[mass > 0] * np.log2(mass[mass > 0])).sum()
    return entropy, ((1 + value**2) * mass + ends).sum()


def _density(z: np.ndarray) -> np.ndarray:
    return np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
