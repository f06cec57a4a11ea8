"""The Triton passes against their reference, and results that arrive at the end of the batch."""

import math
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

pytest.importorskip("triton")

from tests.inspection.padding import assert_same_figures
from tests.kernels.gpu.paths import DEVICE
from trimnorm.inspection import inspect
from trimnorm.inspection.measure import nonfinite, passes, transfer
from trimnorm.inspection.measure.passes import BitCounts, gpu, reference

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 4, 300), torch.float32), ((70, 4, 18), torch.bfloat16), ((90, 4, 1), torch.float16)],
)
def test_tails_equal_the_reference(shape, dtype):
    x = torch.randn(shape) ** 3
    x[0, 0, 0], x[1, 0, -1], x[:, 1], x[:, 2] = 6e4, math.inf, 2.5, math.nan
    x[2, 3, 0] = x[2, 3, -1] = -50  # the first of equal peaks
    x, thresholds = x.to(dtype), (4.0, 2.0, 6.0)
    want = reference.measure_tails(x, thresholds, 1e-5)
    found = gpu.measure_tails(x.to(DEVICE), thresholds, 1e-5)
    for name, got, expected in zip(want._fields, found, want, strict=True):
        np.testing.assert_allclose(got.cpu(), expected, rtol=1e-10, atol=1e-12, err_msg=name)


def test_bit_counts_equal_the_reference():
    anything = torch.randint(-(2**31), 2**31, (5000,), dtype=torch.int32).view(torch.float32)
    edges = torch.tensor([0, 0, 65504, 65519, 65520, 2**-25, 3 * 2**-25, 3.39e38, 3.4e38, math.inf])
    x = torch.cat([anything, torch.randn(500), edges, -edges])
    got, want = BitCounts(), BitCounts()
    reference.count_bits(x, want)
    got.add(*(each.cpu().numpy() for each in gpu.count_bits(x.to(DEVICE))))
    for pair in zip(astuple(got), astuple(want), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-10)


def test_kernels_that_disagree_fail_their_check(monkeypatch):
    check, device = passes._triton_works.__wrapped__, torch.device(DEVICE)
    assert check(device)
    measure = gpu.measure_tails
    monkeypatch.setattr(gpu, "measure_tails", lambda x, *rest: measure(x + 0.01, *rest))
    with pytest.warns(UserWarning, match="fail their check"):
        assert not check(device)


def results_come_late(monkeypatch, model):
    """As from a GPU. Returns a list that grows with each wait during the model's forward pass."""
    waits, running, largest = [], [], passes.largest
    model.register_forward_pre_hook(lambda *call: running.append(True))
    model.register_forward_hook(lambda *call: running.clear())

    def synchronize():
        getattr(torch, DEVICE).synchronize()
        waits.extend(running)

    event = SimpleNamespace(query=lambda: False, synchronize=synchronize)
    monkeypatch.setattr(passes, "_suits_triton", lambda x: True)
    monkeypatch.setattr(nonfinite, "largest", lambda x: torch.as_tensor(largest(x)))
    monkeypatch.setattr(transfer, "record_events", lambda devices: [event])
    return waits


def test_late_results_give_the_same_record_and_never_stall_a_forward_pass(monkeypatch):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Threshold(-50, math.inf))
    batches = [torch.randn(20, 2) ** 3, 1e4 * torch.randn(20, 2), torch.randn(20, 2)]
    want = inspect(model, batches).to_dict()

    waits = results_come_late(monkeypatch, model)
    got = inspect(model.to(DEVICE), [batch.to(DEVICE) for batch in batches]).to_dict()
    assert waits == []
    assert got["first_nonfinite"] == want["first_nonfinite"] is not None
    for key in "max_z", "kurtosis", "tail_fraction", "std_ratio":
        assert got["layers"][0][key] == pytest.approx(want["layers"][0][key], rel=1e-4)
    ours, theirs = ([hit["index"] for hit in r["layers"][0]["top_inputs"]] for r in (got, want))
    assert ours == theirs != []


def test_dead_channels_are_found_on_the_device(monkeypatch):
    model, x = nn.BatchNorm1d(2), torch.randn(20, 2) * torch.tensor([1, 1e-9])
    waits = results_come_late(monkeypatch, model)
    (layer,) = inspect(model.to(DEVICE), [x.to(DEVICE)]).to_dict()["layers"]
    assert (waits, layer["dead"], layer["formats"]["float16"]["underflow"]) == ([], [1], 0)


def test_padding_and_peaks_cost_no_wait(monkeypatch):
    model, x = nn.LayerNorm(2), torch.randn(3, 7, 2) ** 3
    want = inspect(model, [x]).to_dict()
    padded = nn.functional.pad(x, (0, 0, 2, 0), value=math.nan).to(DEVICE)
    batch = {"x": padded, "attention_mask": padded[..., 0].isfinite()}
    waits = results_come_late(monkeypatch, model)
    got = inspect(model.to(DEVICE), [batch], forward=lambda m, b: m(b["x"])).to_dict()
    assert (len(waits), got["first_nonfinite"]) == (0, None)
    assert_same_figures(got, want, 1e-4)
