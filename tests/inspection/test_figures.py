"""Every figure against a direct computation in float64, through Numba and through plain torch."""

import ml_dtypes
import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from tests.inspection.helpers import gaussian_batches
from trimnorm.formats import FORMATS
from trimnorm.inspection import inspect
from trimnorm.inspection.measure.passes import threads

# float64 tensors take the definition in plain torch.
both_paths = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
EPS = 1e-5


def layer_of(batches, dtype=torch.float32, **options):
    batches = [batch.to(dtype) for batch in batches]
    return inspect(nn.Identity(), batches, layers="*", **options).to_dict()["layers"][0]


def by_channel(batch):
    return batch.double().transpose(0, 1).flatten(1).numpy()


def z_scores(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + EPS)


def heavy_batches(shape=(6, 3, 5, 7)):
    batches = [x**3 + index for index, x in enumerate(gaussian_batches(3, shape))]
    return [*batches[:2], batches[2][:-2]]


@both_paths
@pytest.mark.parametrize("shape", [(6, 3, 5, 7), (90, 4)])
def test_tails_agree_with_the_formulas(dtype, shape):
    batches = heavy_batches(shape)
    layer = layer_of(batches, dtype, threshold=2.5)
    parts = [by_channel(batch) for batch in batches]
    pooled, z = np.hstack(parts), np.hstack([z_scores(part) for part in parts])
    expected = {
        "mean": pooled.mean(1),
        "std": pooled.std(1),
        "skew": stats.skew(pooled, 1),
        "kurtosis": stats.kurtosis(pooled, 1, fisher=False),
        "max_z": abs(z).max(),
        "channel_max_z": abs(z).max(1),
        "tail_fraction": (abs(z) > 2.5).mean(),
        "channel_tail_fraction": (abs(z) > 2.5).mean(1),
    }
    for key, value in expected.items():
        np.testing.assert_allclose(layer[key], value, rtol=1e-10, err_msg=key)
    for row in layer["thresholds"]:
        assert row["tail_fraction"] == pytest.approx((abs(z) > row["threshold"]).mean())
        assert row["gaussian_tail_fraction"] == pytest.approx(2 * stats.norm.sf(row["threshold"]))
    histogram = layer["z_histogram"]
    edges = histogram["start"] + histogram["step"] * np.arange(len(histogram["counts"]) + 1)
    assert histogram["counts"] == np.histogram(z, edges)[0].tolist()


@both_paths
@pytest.mark.parametrize("outlier", [30, 1e8, 1e20])
def test_the_effect_of_filtering_agrees_with_the_formula(dtype, outlier):
    batches = heavy_batches()
    batches[0][0, 0, 0, 0] = outlier
    shifts, ratios, weights = [], [], []
    for x in map(by_channel, batches):
        kept = np.ma.array(x, mask=abs(z_scores(x)) > 4)
        deviation = np.sqrt(x.var(1) + EPS)
        shifts.append((kept.mean(1) - x.mean(1)) / deviation)
        ratios.append(np.sqrt(kept.var(1) + EPS) / deviation)
        weights.append(x.shape[1])
    layer = layer_of(batches, dtype)
    np.testing.assert_allclose(layer["mean_shift"], np.average(shifts, 0, weights), rtol=1e-9)
    np.testing.assert_allclose(layer["std_ratio"], np.average(ratios, 0, weights), rtol=1e-9)
    np.testing.assert_allclose(layer["worst_std_ratio"], np.min(ratios, 0), rtol=1e-9)


@both_paths
def test_a_large_mean_costs_no_accuracy(dtype):
    batches = [1e4 + 1e-2 * x for x in gaussian_batches()]
    pooled = np.hstack([by_channel(batch) for batch in batches])
    kurtosis = stats.kurtosis(pooled, 1, fisher=False)
    np.testing.assert_allclose(layer_of(batches, dtype)["kurtosis"], kurtosis, rtol=1e-7)


@both_paths
def test_nonfinite_values_are_counted_and_left_out(dtype):
    (x,) = gaussian_batches(1)
    x[0, 0], x[1, 0, 0, 0], x[:, 2] = torch.nan, -torch.inf, torch.inf
    finite = x[:, 0][x[:, 0].isfinite()].double().numpy()
    layer = layer_of([x], dtype)
    assert layer["nonfinite"] == 64 + 1 + 512
    assert layer["mean"][0] == pytest.approx(finite.mean())
    assert layer["channel_max_z"][0] == pytest.approx(abs(z_scores(finite[None])).max())
    assert layer["mean"][2] is None
    assert layer["formats"]["float16"]["overflow"] == 0


def saturated(values, name):
    kind = np.float16 if name == "float16" else getattr(ml_dtypes, name)
    largest = float(ml_dtypes.finfo(kind).max)
    return values.clip(-largest, largest).astype(np.float32).astype(kind).astype(np.float64)


def snr(values, name):
    return 10 * np.log10((values**2).sum() / ((saturated(values, name) - values) ** 2).sum())


@both_paths
@pytest.mark.parametrize("scale", [2e-7, 1, 3e4])
def test_format_figures_agree_with_rounding_by_ml_dtypes(dtype, scale):
    (x,) = gaussian_batches(1, (20, 2, 20, 20))
    x = x * scale
    x[0] = 0
    x[1] = x[1].bfloat16()  # full of ties
    values = x.double().numpy().ravel()
    floats = [name for name, each in FORMATS.items() if not each.is_integer]
    fits = layer_of([x[:7], x[7:]], dtype, formats=floats)["formats"]
    for name, fit in fits.items():
        rounded, each = saturated(values, name), FORMATS[name]
        # Halved, a value beyond the range shows what it would have rounded to.
        overflow = (abs(values) > each.largest) & (
            2 * abs(saturated(values / 2, name)) > each.largest
        )
        assert fit["overflow"] == overflow.mean(), name
        assert fit["underflow"] == ((rounded == 0) & (values != 0)).mean(), name
        assert fit["subnormal"] == ((rounded != 0) & (abs(values) < each.smallest_normal)).mean()
        assert fit["values_used"] == len(np.unique(rounded)), name
        assert fit["snr_db"] == pytest.approx(snr(values, name), abs=0.1), name
        best = max(snr(values * 2.0**power, name) for power in range(-18, 30))
        assert snr(values * fit["best_scale"], name) > best - 0.2, name
        assert fit["best_snr_db"] == pytest.approx(best, abs=0.2), name


@both_paths
def test_float16_edges_are_exact(dtype):
    edges = [65519.996, 65520, 2.0**-25, 2.0**-25 * 1.0001, 2.0**-14, -0.0, 3.4e38, 1e-45]
    fits = layer_of([torch.tensor(edges)[:, None]], dtype)["formats"]
    counts = [8 * fits["float16"][key] for key in ("overflow", "underflow", "subnormal")]
    assert counts == [2, 2, 1]
    assert fits["float16"]["values_used"] == 4
    assert fits["bfloat16"]["overflow"] == 1 / 8


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_a_half_precision_tensor_is_exact_in_its_own_format(name):
    fit = layer_of(gaussian_batches(), getattr(torch, name))["formats"][name]
    assert (fit["snr_db"], fit["best_scale"]) == (None, 1)


def test_threads_and_memory_layout_change_no_figure(monkeypatch):
    batches = heavy_batches()
    alone = layer_of(batches)
    monkeypatch.setattr(threads, "VALUES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    shared = layer_of([x.contiguous(memory_format=torch.channels_last) for x in batches])
    for key in ("kurtosis", "z_histogram", "exponent_histogram", "top_inputs"):
        assert shared[key] == alone[key]
    for name, fit in alone["formats"].items():
        assert shared["formats"][name] == pytest.approx(fit)
