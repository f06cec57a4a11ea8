import math

import ml_dtypes
import numpy as np
import pytest

from trimnorm.errors import UserError
from trimnorm.formats import FORMATS
from trimnorm.formats.analysis import best_std, fit_gaussian

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = [name for name, format in FORMATS.items() if not format.is_integer]
GAUSSIANS = [(0, 1), (0, 0.03), (0, 3), (0.7, 1.5), (-5, 0.2), (0, 300)]
DRAWS = np.random.default_rng(0).standard_normal(400_000)


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def sampled(name, mean, std):
    x = mean + std * DRAWS
    largest = float(ml_dtypes.finfo(numpy_type(name)).max)
    rounded = x.clip(-largest, largest).astype(numpy_type(name)).astype(np.float64)
    shares = np.unique(rounded, return_counts=True)[1] / len(x)
    noise = np.mean((rounded - x) ** 2)
    return -(shares * np.log2(shares)).sum(), 10 * math.log10(std**2 / noise)


@pytest.mark.parametrize("name", FLOATS)
def test_entropy_and_noise_match_sampling(name):
    for mean, std in GAUSSIANS:
        entropy, snr = sampled(name, mean, std)
        fit = fit_gaussian(name, mean, std)
        # Sampling misses rare values, which lowers the entropy of a format with many.
        assert fit.entropy == pytest.approx(entropy, abs=0.06 if "16" in name else 0.01)
        assert fit.snr == pytest.approx(snr, abs=0.1)


@pytest.mark.parametrize("name", FLOATS)
def test_the_count_matches_a_walk_over_all_codes(name):
    dtype = numpy_type(name)
    codes = np.arange(2 ** FORMATS[name].bits, dtype=f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = np.unique(codes.astype(np.float64))
    for mean, std in GAUSSIANS:
        inside = (values >= mean - 3 * std) & (values <= mean + 3 * std)
        assert fit_gaussian(name, mean, std).values == inside.sum()


def test_formats_too_wide_to_walk_are_exact_too():
    single, double = fit_gaussian("float32"), fit_gaussian("float64")
    assert single.snr == pytest.approx(sampled("float32", 0, 1)[1], abs=0.05)
    assert single.values == 2 * int(np.float32(3).view(np.int32)) + 1
    assert double.snr - single.snr == pytest.approx(29 * 20 * math.log10(2), abs=1e-6)
    assert double.entropy - single.entropy == pytest.approx(29, abs=1e-4)


def test_in_a_wide_format_only_the_place_between_powers_of_two_matters():
    snrs = [fit_gaussian("float32", 0, std).snr for std in (1 / 16, 1, 16, 1.3)]
    assert snrs[:3] == pytest.approx([snrs[0]] * 3, abs=1e-9)
    assert 1e-4 < abs(snrs[3] - snrs[0]) < 0.1


@pytest.mark.parametrize(("name", "mean"), [("float4_e2m1fn", 0), ("float6_e2m3fn", 1)])
def test_sampling_finds_no_better_deviation(name, mean):
    best = best_std(name, mean)
    at_best, *others = (sampled(name, mean, best.std * k)[1] for k in (1, 0.5, 0.8, 1.25, 2))
    assert at_best == pytest.approx(best.snr, abs=0.1)
    assert at_best > max(others)
    assert best.low < best.std < best.high < 4 * best.low


@pytest.mark.parametrize("name", ["e2m0", "e11m0", "e2m52", "float64", "float8_e5m3fnu"])
@pytest.mark.parametrize("mean", [0, 1.1, -1e100])
@pytest.mark.parametrize("std", [1e-100, 1, 1e100])
def test_extremes_give_finite_figures(name, mean, std):
    fit = fit_gaussian(name, mean, std)
    assert math.isfinite(fit.snr)
    assert 0 <= fit.entropy <= 64


@pytest.mark.parametrize(("mean", "std"), [(0, 0), (0, -1), (0, math.nan), (math.inf, 1)])
def test_an_impossible_gaussian_is_refused(mean, std):
    with pytest.raises(UserError, match="must be between"):
        fit_gaussian("float16", mean, std)


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int4", 7)])
def test_integer_formats_match_sampling(name, largest):
    for mean, std in GAUSSIANS:
        x = mean + std * DRAWS
        noise = np.mean((x.round().clip(-largest, largest) - x) ** 2)
        fit = fit_gaussian(name, mean, std)
        assert fit.snr == pytest.approx(10 * math.log10(std**2 / noise), abs=0.1)
        assert fit.values == (abs(np.arange(-largest, largest + 1) - mean) <= 3 * std).sum()
