"""Padding counts nowhere."""

from collections import UserDict
from itertools import cycle

import pytest
import torch
from torch import nn

from tests.inspection.helpers import has_hooks, kinds
from tests.inspection.padding import assert_same_figures
from trimnorm.inspection import inspect, watch


class Tokens(nn.Module):
    """Sees its tokens in the usual layouts. No token affects another."""

    def __init__(self):
        super().__init__()
        self.norm, self.turned = nn.LayerNorm(6), nn.LayerNorm(6)
        self.heads_first, self.heads_last = nn.RMSNorm(3), nn.RMSNorm(3)
        self.across = nn.Conv1d(6, 2, 1)

    def forward(self, x, attention_mask=None):
        heads = x.unflatten(2, (2, 3))
        self.turned(x.transpose(0, 1))
        self.heads_first(heads.transpose(1, 2))
        self.heads_last(heads)
        self.across(x.mT)
        return self.norm(x)


def pad(x, value, before):
    """Rows get 4 positions more, `before` of them in front."""
    batch = {
        "attention_mask": torch.zeros(len(x), x.shape[1] + 4),
        "x": torch.full((len(x), x.shape[1] + 4, x.shape[2]), value),
    }
    for row, start in zip(range(len(x)), cycle(before)):
        batch["x"][row, start : start + x.shape[1]] = x[row]
        batch["attention_mask"][row, start : start + x.shape[1]] = 1
    return batch


def record_of(model, batches, **options):
    return inspect(model, batches, **options).to_dict()


@pytest.mark.parametrize("value", [0.0, 1e30, torch.nan])
@pytest.mark.parametrize("before", [[0], [4], [0, 3, 1]])
def test_results_with_padding_equal_those_without(value, before):
    model, batches, layers = Tokens(), (torch.randn(14, 9, 6) ** 3).split(7), ["*Norm", "across"]
    want = record_of(model, batches, layers=layers)
    got = record_of(model, [pad(x, value, before) for x in batches], layers=layers)
    assert_same_figures(got, want, 1e-5)
    assert (
        got["layers"][0]["formats"]["float8_e4m3fn"]
        == want["layers"][0]["formats"]["float8_e4m3fn"]
    )
    assert (got["suspects"], got["first_nonfinite"]) == ([], None)
    assert not has_hooks(model)


def test_sequences_of_unequal_length_give_the_figures_of_their_real_tokens():
    x, real = torch.randn(5, 8, 6), torch.arange(8) >= torch.tensor([[0], [7], [3], [8], [5]])
    x[2, 6, 1] = 9
    record = record_of(Tokens(), [{"x": x, "attention_mask": real}], layers="norm")
    (layer,), tokens = record["layers"], x[real].double()
    z = (tokens - tokens.mean(0)) / (tokens.var(0, correction=0) + 1e-5).sqrt()
    assert layer["channel_max_z"] == pytest.approx(z.abs().amax(0).tolist())
    assert [layer["peak"][key] for key in ("index", "position", "grid")] == [2, [3], [5]]
    assert {hit["index"] for hit in layer["top_inputs"]} == {0, 1, 2, 4}
    assert record["suspects"] == []


@pytest.mark.parametrize(
    ("wrap", "forward"),
    [
        (UserDict, None),
        (lambda b: (b, torch.arange(7)), None),
        (lambda b: b | {"attention_mask": b["attention_mask"].log()}, None),
        (dict, lambda model, b: model(b["x"])),
        (lambda b: (b["x"], b["attention_mask"]), lambda model, b: model(*b)),
        (lambda b: [b["x"], b["attention_mask"]], lambda m, b: m(b[0], attention_mask=b[1].bool())),
    ],
)
def test_the_mask_is_found_in_the_batch_or_in_the_call(wrap, forward):
    model, x = Tokens(), torch.randn(7, 9, 6)
    got = record_of(model, [wrap(pad(x, torch.inf, [1, 4]))], forward=forward)
    assert_same_figures(got, record_of(model, [x]), 1e-5)
    assert (got["suspects"], got["first_nonfinite"]) == ([], None)


def test_suspects_are_judged_by_their_real_positions():
    x = torch.randn(30, 9, 6)
    x[3], x[8], x[20, 4, 4] = x[3] * 100, x[8] / 255, torch.nan
    found = inspect(Tokens(), [pad(part, -9999.0, [2, 0]) for part in x.split(10)])
    suspects = found.to_dict()["suspects"]
    reasons = {each["index"]: each["reason"] for each in suspects}
    assert reasons == {3: "too large", 8: "too small", 20: "not finite"}
    sizes = x.nan_to_num().square().mean((1, 2)).sqrt()
    assert suspects[0]["size"] == pytest.approx((sizes[3] / sizes.median()).item(), rel=0.02)
    assert found.to_dict()["first_nonfinite"] == {"layer": None, "tensor": "batch", "batch": 2}
    assert "channel_dim=-1" in kinds(found)["suspects"]["code"]


def test_flattened_tokens_are_masked_pooled_rows_kept_and_other_lengths_named():
    model = nn.ModuleDict({name: nn.Linear(6, 2) for name in ("flat", "pooled", "halved")})

    def forward(model, batch):
        x = batch["x"]
        return model.flat(x.flatten(0, 1)), model.pooled(x[:, 5]), model.halved(x[:, ::2])

    x = torch.randn(13, 9, 6)
    x[4, 3, 2] = 50
    found = inspect(model, [pad(x, 99.0, [4])], forward=forward)
    flat, pooled, _ = found.to_dict()["layers"]
    assert (flat["values"], pooled["values"]) == (13 * 9 * 6, 13 * 6)
    assert [flat["peak"][key] for key in ("value", "index", "position")] == [50, 4, [3]]
    assert kinds(found)["padding_counted"]["layers"] == ["halved"]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
def test_an_encoder_and_a_decoder_of_one_length_each_get_their_own_mask(batch_first):
    model = nn.Transformer(4, 2, 1, 1, 8, batch_first=batch_first)
    source, target = torch.arange(5) >= torch.tensor([[5, 4, 3, 2, 1], [1, 1, 1, 2, 2]])[..., None]
    x = torch.randn(5, 5, 4)
    batch = {"src": x, "tgt": x, "src_key_padding_mask": source, "tgt_key_padding_mask": target}
    for layer in record_of(model, [batch])["layers"]:
        assert layer["values"] == layer["channels"] * (15 if "encoder" in layer["name"] else 7)
    last = record_of(model, [batch], layers="decoder.norm")["layers"][0]["tensors"]["output"]
    output = model.eval()(**batch).detach()
    real = (output if batch_first else output.transpose(0, 1))[~target]
    assert last["mean"] == pytest.approx(real.mean(0).tolist(), abs=1e-5)


def test_a_watcher_leaves_padding_out_of_maxima_and_gradients():
    model, batches = Tokens(), torch.randn(8, 7, 9, 6)
    with watch(model, every=1, layers="norm") as plain:
        for x in batches:
            model(x).pow(3).sum().backward()
    with watch(model, every=1, layers="norm") as watcher:
        for step, x in enumerate(batches):
            model(**pad(x, 1e4 * (step == 7), [0, 2])).pow(3).sum().backward()
    got = watcher.result().to_dict()
    assert_same_figures(got, plain.result().to_dict(), 1e-5)
    assert "gradient" in got["layers"][0]["tensors"]
    assert (got["spikes"], got["suspects"]) == ([], [])
