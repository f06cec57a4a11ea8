"""Each tensor's largest value over its median, and the layers that are watched for it."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from tests.inspection.helpers import gaussian_batches, kinds, planted_batches, small_net
from trimnorm.inspection import inspect, watch
from trimnorm.inspection.measure.passes import threads
from trimnorm.inspection.reporting.page import render_inspection


class Conv1D(nn.Module):
    """As in Hugging Face's GPT-2."""

    def __init__(self, nf, nx):
        super().__init__()
        self.nf, self.weight = nf, nn.Parameter(torch.randn(nx, nf))

    def forward(self, x):
        return x @ self.weight


def peak_of(batches, **options):
    return inspect(nn.Identity(), batches, layers="*", **options).to_dict()["layers"][0]["peak"]


def language_model():
    """Token 0 has 2,835 in channel 5 of the residual stream, and channel 7 is dead."""
    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), Conv1D(8, 16), nn.Linear(8, 3))
    model[0].weight.data[0, 5], model[0].weight.data[:, 7] = 2835, 0
    tokens = torch.randint(1, 50, (12, 40))
    tokens[3:, 2] = 0
    return model, tokens


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(9, 5, 6, 70), (700, 6)])
def test_value_place_and_median_are_those_of_float64(dtype, shape, monkeypatch):
    monkeypatch.setattr(threads, "VALUES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x = (torch.randn(shape) ** 3).to(dtype)
    x[0, 0], x[1, 1], x[2, 2], x[:, 3] = torch.nan, torch.inf, -torch.inf, 0
    values = x.double().nan_to_num(0, 0, 0).numpy()
    index, channel, *position = np.unravel_index(abs(values).argmax(), shape)
    median = np.median(abs(values[values != 0]))
    peak = peak_of(x.tensor_split(3), ids=[f"no. {row}" for row in range(len(x))])
    assert peak["value"] == values[index, channel, *position]
    assert (peak["index"], peak["id"], peak["channel"]) == (index, f"no. {index}", channel)
    assert peak["position"] == (position or [0])
    assert peak["median"] == pytest.approx(median, rel=1 / 128)  # half a pattern's width
    assert peak["ratio"] == abs(peak["value"]) / peak["median"]


def test_the_largest_value_need_not_be_the_one_of_largest_z():
    batches = planted_batches()
    for x in batches:
        x[:, 1] -= 500
    batches[2][1, 1, 4, 6] = batches[2][5, 1, 0, 0] = -510
    peak = peak_of(batches)
    assert (peak["value"], peak["index"], peak["position"]) == (-510, 17, [4, 6])


@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_tensor_without_sizes_has_no_peak(value):
    assert peak_of([torch.full((4, 3), value)]) is None


def test_a_value_that_z_hides_is_plain_in_summary_and_page():
    model, tokens = language_model()
    found = inspect(model, tokens.split(6))
    record, told = found.to_dict(), kinds(found)["massive_values"]
    assert record["layers"][0]["max_z"] < 10
    assert told["title"].startswith("A value of 2,835 where the median size is 0.")
    assert "the input of layer 1: channel 5 at position 2 of input 3" in told["text"]
    assert told["title"] in str(found)
    assert "<b>2,835</b>, in channel 5 at position 2 of input 3" in render_inspection(record)


def test_a_model_without_batch_norms_hears_nothing_of_filters():
    model, tokens = language_model()
    loud = gaussian_batches(2, (16, 4, 16))
    quiet = inspect(model[1:], loud)
    loud[0][0] *= 100
    found = inspect(model, tokens.split(6))
    assert "trimnorm.simulate" in str(found)
    assert "trimnorm.sensitivity" in str(found)
    assert "dead" in kinds(found)
    for each in found, quiet, inspect(model[1:], loud):
        assert not re.search("convert|filter|threshold|variance_floor", str(each), re.IGNORECASE)
    page = re.sub("<style>.*?</style>", "", render_inspection(found.to_dict()), flags=re.DOTALL)
    assert not re.search("convert|filter|threshold", page, re.IGNORECASE)


def test_linear_layers_are_watched_in_order_of_use_unless_there_are_batch_norms():
    def names(model, batch):
        record = inspect(model, [batch]).to_dict()
        assert all("output" in layer["tensors"] for layer in record["layers"])
        return [layer["name"] for layer in record["layers"]] + record["layers_not_run"]

    model = nn.Sequential(Conv1D(8, 4), nn.LayerNorm(8), nn.Linear(8, 3))
    assert names(model, torch.randn(5, 6, 4)) == ["0", "1", "2"]
    assert names(nn.Linear(4, 4), torch.randn(5, 4)) == [""]
    assert names(small_net(), torch.randn(2, 3, 8, 8)) == ["1", "5"]
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    assert names(block, torch.randn(5, 6, 4)) == ["norm1", "linear1", "linear2", "norm2"]


def test_a_gradient_that_comes_after_the_next_forward_pass_keeps_its_input():
    model, (first, second) = nn.LayerNorm(4), gaussian_batches(2, (3, 5, 4))
    weights = torch.ones(3, 5, 4)
    weights[1, 2, 3] = 9
    with watch(model, every=1) as watcher:
        ((model(first) * weights).sum() + model(second).sum()).backward()
    peak = watcher.result().to_dict()["layers"][0]["tensors"]["gradient"]["peak"]
    assert (peak["value"], peak["index"], peak["position"], peak["channel"]) == (9, 1, [2], 3)


def test_a_linear_layers_small_inputs_are_not_called_dead():
    x = 1e-3 * torch.randn(400, 4)
    x[:, 0], x[7, 1] = 0.1, 0.02
    (layer,) = inspect(nn.Linear(4, 4), [x]).to_dict()["layers"]
    z = (x[7, 1] - x[:, 1].mean()) / x[:, 1].std(correction=0)
    assert (layer["dead"], layer["max_z"]) == ([0], pytest.approx(z.item(), rel=1e-4))


def test_the_largest_value_is_not_told_twice():
    x = torch.rand(8, 4)
    x[0, 0] = 3000
    layer = nn.Linear(4, 4, bias=False)
    layer.weight.data = 1.0001 * torch.eye(4)
    found = inspect(layer, [x])
    assert "Such values reach" not in kinds(found)["massive_values"]["text"]
