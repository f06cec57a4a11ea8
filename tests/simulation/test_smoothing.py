import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.simulation.models import Running, brittle, relative_error
from trimnorm import simulate
from trimnorm.errors import UserError
from trimnorm.simulation import smooth

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def loud(norm, *readers):
    """Make one of the norm's channels a thousand times larger, and its readers' weights smaller."""
    norm.weight.data[0] = 1000
    for reader in readers:
        getattr(reader, "weight", reader).data[:, 0] /= 1000
    return norm, *readers


def gated(run):
    up, down = brittle()
    return Running(run, up=up, down=down, gate=nn.Linear(8, 16)), torch.randn(64, 8)


def two_readers():
    norm, a, b = loud(nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8))

    def run(self, x):
        x = self.norm(x).transpose(0, 1).contiguous()
        return self.a(x[1:]).sum(0) + self.b(x.flatten(0, 1)).view(-1, len(x[0]), 8).sum(0)

    return Running(run, norm=norm, a=a, b=b), torch.randn(16, 5, 8)


def convolutions():
    norm, conv = loud(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"))
    return nn.Sequential(norm, nn.ReLU(True), nn.MaxPool2d(2), conv), torch.randn(16, 4, 8, 8)


def pre_norm_attention():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)
    loud(layer.norm1, layer.self_attn.in_proj_weight)
    return layer, torch.randn(16, 5, 8)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (brittle(), torch.randn(64, 8)),
        lambda: (brittle(between=[nn.ReLU(), nn.Dropout()]), torch.randn(64, 8)),
        lambda: (nn.Sequential(*loud(nn.RMSNorm(8), nn.Linear(8, 8))), torch.randn(64, 8)),
        lambda: gated(lambda self, x: self.down(F.silu(self.gate(x)) * self.up(x))),
        lambda: gated(lambda self, x: self.down(self.up(x) * self.gate(x).sigmoid())),
        two_readers,
        convolutions,
        pre_norm_attention,
    ],
)
def test_outliers_are_cured_and_the_function_stays(make):
    model, x = make()
    original, unseen = copy.deepcopy(model.eval()), torch.randn_like(x)

    def error():
        with simulate(model, [x]):
            return relative_error(model(x), original(x))

    before, parameters = error(), list(model.parameters())
    assert smooth(model, iter(x.split(8))) is model
    assert error() < min(before / 5, 0.03)
    assert relative_error(model(unseen), original(unseen)) < 1e-5
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(original.state_dict())


def test_inputs_and_weights_end_with_proportional_peaks():
    model, x = nn.Sequential(*loud(nn.LayerNorm(8), nn.Linear(8, 8))), torch.randn(64, 8)
    smooth(model, [x])
    ratios = model[0](x).abs().amax(0) / model[1].weight.abs().amax(0)
    assert (ratios.max() / ratios.min()).item() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_keep_their_outputs_exactly(dtype):
    model, x = brittle().to(dtype), torch.randn(64, 8).to(dtype)
    model[1].weight.data[:, 0] = 2.0**-12  # no subnormal
    expected = model(x)
    smooth(model, [x])
    assert model[0](x).abs().max() < 10
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    "run",
    [
        lambda self, x: self.fc(y := self.norm(x)) + y,
        lambda self, x: (self.fc(y := self.norm(x)), y),
        lambda self, x: (self.fc(y := self.norm(x)), SimpleNamespace(features=y)),
        lambda self, x: self.fc(F.gelu(self.norm(x))),
        lambda self, x: self.fc((y := self.norm(x)) * y),
        lambda self, x: self.fc(self.norm(x)) + self.fc(x),
        lambda self, x: self.fc(self.norm(x)) + torch.einsum("ni,oi->no", x, self.fc.weight),
        lambda self, x: self.fc(self.norm(x)) * self.norm.weight.sum(),  # only the check sees this
        lambda self, x: (self.fc if len(x) > 1 else self.spare)(self.norm(x)),
    ],
)
def test_what_would_change_the_function_is_left_alone(run):
    norm, fc = loud(nn.LayerNorm(8), nn.Linear(8, 8))
    spare = {"spare": nn.Linear(8, 8)} if "spare" in run.__code__.co_names else {}
    model = Running(run, norm=norm, fc=fc, **spare)
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(UserWarning, match="changed nothing"):
        smooth(model, [torch.randn(64, 8)])
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_a_fold_that_fails_the_check_does_not_take_the_others_with_it():
    def run(self, x):
        return self.good(x) + self.bad(x) * self.bad[0].bias[0].item() / 1000

    model, x = Running(run, good=brittle(), bad=brittle()), torch.randn(64, 8)
    expected = model(x)
    smooth(model, [x])
    assert relative_error(model(x), expected) < 1e-5
    assert model.good[0](x).abs().max() < 10 < model.bad[0](x).abs().max()


def test_a_tie_that_no_config_records_is_kept_and_named():
    model = nn.Sequential(nn.Embedding(9, 8), *loud(nn.LayerNorm(8), nn.Linear(8, 9)))
    model[2].weight = model[0].weight
    with pytest.warns(UserWarning, match="left out 2, whose weight is tied"):
        smooth(model, [torch.arange(9)])
    assert model[2].weight is model[0].weight
    assert model[1].weight[0] == 1000


def test_a_channel_that_was_nearly_silent_is_not_blown_up():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.randn(64, 8)
    model[0].bias.data[0] -= model[0](x)[:, 0].max().item() - 1e-5
    before = model[0].weight[0].norm().item()
    assert smooth(model, [x])[0].weight[0].norm() < 8 * before


def test_an_interruption_leaves_the_weights_the_modes_and_the_statistics_as_they_were():
    (inner, x), calls = convolutions(), []

    def run(self, x):
        calls.append(1)
        if len(calls) == 3:  # the check of the changed model
            raise KeyboardInterrupt
        return self.inner(x)

    model = Running(run, inner=inner).train()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt):
        smooth(model, [x])
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("device", "batches", "message"),
    [("cpu", [], "empty"), ("cpu", torch.ones(2, 8), r"\[x\]"), ("meta", [], "offloaded")],
)
def test_a_mistake_is_named(device, batches, message):
    with pytest.raises(UserError, match=message):
        smooth(brittle().to(device), batches)


def test_a_convolutions_ordinary_channels_are_left_alone():
    model, x = convolutions()
    assert smooth(model, [x])[0].weight[1:].tolist() == [1, 1, 1]
    with pytest.warns(UserWarning, match="changed nothing"):
        smooth(model, [x])
