import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tests.surgery.models import (
    TARGET,
    ZOO,
    assert_close,
    filtered,
    images,
    small_cnn,
    snapshot,
    trained,
)
from trimnorm.errors import UserError
from trimnorm.layers import FilteredBatchNorm2d, FilteredGroupNorm, SyncFilteredBatchNorm
from trimnorm.surgery import convert, revert


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize("sync", [False, True])
def test_round_trip_leaves_nothing_behind(name, sync):
    model = trained(ZOO[name]())
    stock = copy.deepcopy(model)
    convert(model, target_mean=-0.7, target_std=3, sync=sync, fuse=True)
    assert revert(model) is model
    assert [(type(m), sorted(vars(m)), repr(m)) for m in model.modules()] == [
        (type(m), sorted(vars(m)), repr(m)) for m in stock.modules()
    ]
    assert_close(model.state_dict(), stock.state_dict(), 1e-5)
    assert b"trimnorm" not in pickle.dumps(model)


@pytest.mark.slow
def test_reverted_model_loads_and_runs_without_trimnorm(tmp_path):
    model, x = convert(small_cnn(), fuse=True, **TARGET), images()
    model(x)
    expected = model.eval()(x)
    torch.save((revert(model), x, expected), tmp_path / "model.pt")
    program = """
import sys, torch
sys.modules["trimnorm"] = None
model, x, expected = torch.load("model.pt", weights_only=False)
torch.testing.assert_close(torch.jit.script(model)(x), expected, rtol=1e-4, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("mean", "std"), [(0, 16), (0.5, 16), (-2, 1 / 16), (1, 1)])
@pytest.mark.parametrize("deviation", [1, 0.02, 0.001])
@pytest.mark.parametrize("steps", [0, 1])
def test_checkpoint_gives_a_new_stock_model_the_same_outputs(mean, std, deviation, steps):
    model = convert(nn.BatchNorm2d(3, momentum=1), target_mean=mean, target_std=std)
    x = deviation * torch.randn(6, 3, 8, 8)
    for _ in range(steps):
        model(x)
    expected, stock = model.eval()(x), nn.BatchNorm2d(3).eval()
    stock.load_state_dict(revert(model).state_dict())
    assert model.eps == 1e-5
    assert_close(stock(x), expected)


def test_layers_built_by_hand_revert_with_their_activations():
    model = nn.Sequential(
        FilteredBatchNorm2d(3, activation="silu", target_std=0.3),
        SyncFilteredBatchNorm(3, activation="relu"),
    )
    x = images()
    expected = trained(model)(x)
    stock = nn.Sequential(
        nn.Sequential(nn.BatchNorm2d(3), nn.SiLU()), nn.Sequential(nn.SyncBatchNorm(3), nn.ReLU())
    ).eval()
    stock.load_state_dict(revert(model).state_dict())
    assert snapshot(model) == snapshot(stock)
    assert_close([model(x), stock(x)], [expected] * 2)
    assert b"trimnorm" not in pickle.dumps(model)


def test_chain_with_a_fused_pair_and_a_layer_built_by_hand_reverts():
    model = trained(small_cnn().append(FilteredBatchNorm2d(6, activation="relu")))
    x = images()
    expected = convert(model, fuse=True)(x)
    assert_close(revert(model)(x), expected)


class Slicing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(FilteredBatchNorm2d(3, activation="relu"), nn.Tanh())
        self.last = FilteredGroupNorm(1, 3, threshold=None, activation="gelu")

    def forward(self, x):
        return self.last(self.body[:1](x) + len(str(self.body[1])))


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.body[:1], lambda m: m.last])
def test_activation_stays_in_the_norms_place_for_whoever_holds_the_layer(part):
    model, x = trained(Slicing()), images()
    expected = model(x), model.body[:1](x), model.body[1:](x)
    assert not filtered(revert(part(model)))
    assert_close((model(x), model.body[:1](x), model.body[1:](x)), expected)


def test_hook_and_optimizer_of_a_layer_with_an_activation_still_apply():
    layer, seen, x = trained(FilteredBatchNorm2d(3, activation="relu")), [], images()
    layer.register_forward_hook(lambda module, args, output: seen.append(output))
    weight, expected = layer.weight, layer(x)
    revert(layer)(x)
    assert_close(seen, [expected] * 2)
    assert layer[0].weight is weight


def test_part_of_a_model_reverts_on_its_own():
    inner = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    model, x = trained(nn.Sequential(inner, nn.SiLU(), nn.BatchNorm2d(3))), images()
    expected = model(x)
    convert(model, fuse=True, **TARGET)
    revert(inner)
    assert list(filtered(model)) == ["2"]
    assert_close(model(x), expected)
    assert_close(revert(model)(x), expected)


def test_stock_model_is_left_as_it_is():
    model = trained(small_cnn())
    before = snapshot(model)
    assert snapshot(revert(model)) == before


class Residual(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm = FilteredBatchNorm2d(3, **options)

    def forward(self, x):
        return self.norm(x, residual=x)


def called(model):
    model(images())
    return model


def pruned(layer):
    return prune.l1_unstructured(layer, "weight", 1)


class Subclass(FilteredBatchNorm2d):
    pass


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (lambda: FilteredBatchNorm2d(3, affine=False, target_std=2), "'1'.*no γ and β"),
        (lambda: FilteredBatchNorm2d(3, bias=False, target_mean=1), "'1'.*no β"),
        (lambda: FilteredBatchNorm2d(3, track_running_stats=False), "'1'.*no running statistics"),
        (lambda: called(Residual(activation="relu")), r"'1\.norm'.*residual="),
        (lambda: called(Residual()), r"'1\.norm'.*residual="),
        (lambda: pruned(FilteredBatchNorm2d(3, activation="relu")), "'1'.*pruning"),
        (lambda: Subclass(3), "'1'.*subclass"),
    ],
)
def test_an_error_leaves_the_whole_model_as_it_was(last, message):
    model = nn.Sequential(convert(small_cnn(), fuse=True, **TARGET), last())
    before = snapshot(model)
    with pytest.raises(UserError, match=message):
        revert(model)
    assert snapshot(model) == before
