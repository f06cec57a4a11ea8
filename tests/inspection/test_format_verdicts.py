"""One verdict for each format and tensor, and the integer formats."""

from functools import cache
from itertools import permutations
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.inspection.helpers import gaussian_batches, kinds
from trimnorm.formats import FORMATS, get_format, round_to
from trimnorm.inspection import inspect
from trimnorm.inspection.record import FitVerdict
from trimnorm.inspection.reporting.page import render_inspection

NAMES = list(FORMATS)
severity = get_args(FitVerdict).index


def found_for(x, formats=NAMES):
    return inspect(nn.Identity(), [x], layers="*", formats=formats)


def fits_for(x, formats=NAMES):
    return found_for(x, formats).to_dict()["layers"][0]["formats"]


@cache
def nested_pairs():
    """Every value of these formats is a float16 or a bfloat16."""
    codes = torch.arange(2**15, dtype=torch.int16)
    every = torch.cat([codes.view(kind).double() for kind in (torch.float16, torch.bfloat16)])
    held = {name: round_to(every, name, saturate=True) == every for name in NAMES}
    return [(a, b) for a, b in permutations(NAMES, 2) if (held[a] >= held[b]).all()]


@settings(max_examples=60)
@given(
    scale=st.floats(-30, 20),
    spread=st.floats(0, 10),
    outlier=st.floats(0, 20),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_a_format_that_contains_another_is_never_judged_worse(scale, spread, outlier, dtype):
    x = 2 ** (scale + spread * gaussian_batches(1, (200, 3))[0])
    x[0, 0] *= 2**outlier
    found = found_for(x.to(dtype))
    fits = found.to_dict()["layers"][0]["formats"]
    assert ("float16", "float8_e4m3fn") in nested_pairs()
    for wide, narrow in nested_pairs():
        for terms in "verdict", "scaled_verdict":
            assert severity(fits[wide][terms]) <= severity(fits[narrow][terms]), (wide, narrow)

    told = kinds(found)
    for fit in fits.values():
        assert severity(fit["scaled_verdict"]) <= severity(fit["verdict"])
    levels = {}
    for name in "float16", "float8_e4m3fn", "int8":
        (one,) = [each for each in told.values() if f"a scale, {name} " in each["title"]]
        assert (one["level"] == "good") == (fits[name]["verdict"] == "fits")
        levels[name] = ["good", "note", "warn"].index(one["level"])
    assert levels["float16"] == min(levels.values())


def test_small_values_that_float16_loses_are_lost_to_float8_too():
    x = torch.randn(500, 8)
    x[::8] *= 1e-9
    found = found_for(x, ["float16", "float8_e4m3fn"])
    told = kinds(found)
    assert told["float16_underflow"]["title"] == "Without a scale, float16 loses small activations"
    assert "With a scale for each tensor it holds them" in told["float16_underflow"]["text"]
    assert "it still loses small activations" in told["float8_scale"]["text"]
    assert "float8_fits" not in told
    assert render_inspection(found.to_dict()).count(">loses small values<") == 3 * 3


@pytest.mark.parametrize("size", [1, 50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dead_channels_count_against_no_format(size, dtype):
    x = torch.randn(200, 8, dtype=dtype)
    x[:, :5] *= 1e-9
    x[:4, 5] = 1e-9  # a live channel's small values still count
    found = inspect(nn.BatchNorm1d(8).to(dtype), x.split(size), formats=NAMES)
    layer = found.to_dict()["layers"][0]
    assert layer["dead"] == [0, 1, 2, 3, 4]
    assert layer["formats"]["float16"]["underflow"] <= 4 / 1600
    assert layer["formats"]["float16"]["verdict"] == "fits"
    assert layer["formats"]["int8"]["scaled_underflow"] < 0.02  # the dead are 62%
    assert not {"massive_values", "float16_underflow"} & kinds(found).keys()
    if size > 1:
        assert layer["formats"]["float16"]["underflow"] == 4 / 1600


def test_a_constant_channel_can_still_overflow():
    x = torch.randn(200, 2)
    x[:, 0] = 1e6
    assert fits_for(x, ["float16"])["float16"]["verdict"] == "overflows"


def snr(x, name):
    noise = round_to(x, name, saturate=True) - x
    return 10 * (x.square().sum() / noise.square().sum()).log10().item()


@pytest.mark.parametrize("name", ["int8", "int4", "float8_e4m3fn"])
@pytest.mark.parametrize("scale", [0.01, 3, 40, 1e3])
@pytest.mark.parametrize("power", [1, 3])
def test_figures_agree_with_really_rounding(name, scale, power):
    x = torch.randn(4000, 4) ** power * scale
    fit, x, largest = fits_for(x, [name])[name], x.double(), get_format(name).largest
    rounded = round_to(x, name, saturate=True)
    assert fit["underflow"] == (rounded == 0).double().mean()
    # From 64 up, int8's are read off float16's, where a value near a tie becomes one.
    unsure = (x.abs() > 64) & (x.abs() < 127) & (x.half().frac().abs() == 0.5) & (name == "int8")
    assert abs(fit["values_used"] - len(rounded.unique())) <= unsure.sum()
    assert fit["snr_db"] == pytest.approx(snr(x, name), abs=0.1)
    best = max(snr(x * 2.0**each, name) for each in range(-18, 18))
    assert fit["best_snr_db"] == pytest.approx(best, abs=0.2)
    assert snr(x * fit["best_scale"], name) > best - 0.2
    if name.startswith("int"):
        assert (fit["overflow"], fit["subnormal"]) == ((x.abs() > largest).double().mean(), 0)
        assert fit["values_available"] == 2 * largest + 1

    scaled = x * 2 ** (largest / x.abs().max()).log2().floor()
    assert fit["scaled_underflow"] == (round_to(scaled, name) == 0).double().mean()
    assert fit["scaled_snr_db"] == pytest.approx(snr(scaled, name), abs=0.1)


def test_whole_numbers_are_exact_in_int8():
    fit = fits_for(torch.arange(-127.0, 128)[:, None], ["int8"])["int8"]
    assert (fit["verdict"], fit["snr_db"], fit["values_used"]) == ("fits", None, 255)
