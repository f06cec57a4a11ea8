"""Entering, training in and leaving the block of `simulate`."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import trimnorm
from tests.simulation.models import Running, brittle, fake, fake_rows, images, net, relative_error
from trimnorm import sensitivity, simulate
from trimnorm._torch import has_hooks
from trimnorm.errors import UserError


def assert_unchanged(model, before):
    assert list(model.state_dict()) == list(before)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def assert_released(model):
    assert not any(map(has_hooks, model.modules()))
    assert not any("forward" in vars(module) for module in model.modules())
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_calibration_moves_no_statistic_mode_or_generator():
    model = net().train()
    model[3].eval()
    loader = DataLoader(TensorDataset(images(), torch.arange(8)), 4, shuffle=True)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with simulate(model, loader) as entered:
        assert entered is model
        assert_unchanged(model, before)
        assert [layer.training for layer in model] == [True] * 3 + [False] + [True] * 2
        assert torch.equal(torch.get_rng_state(), random)
    assert_unchanged(model, before)
    assert_released(model)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("failing_call", [1, 2])
def test_an_exception_in_the_model_leaves_it_as_it_was(error, failing_call):
    calls = []

    def run(self, x):
        calls.append(self.net(x))
        if len(calls) == failing_call:
            raise error
        return calls[-1]

    model, x = Running(run, net=net()).eval(), images()
    before, wide = copy.deepcopy(model.state_dict()), model.net(x)
    with pytest.raises(error), simulate(model, [x]):
        model(x)
    assert_unchanged(model, before)
    assert_released(model)
    with simulate(model, [x]):
        assert not torch.equal(model(x), wide)
    assert torch.equal(model(x), wide)


def test_gradients_are_those_of_the_rounded_operands():
    layer, x = nn.Linear(6, 5), torch.randn(4, 6, requires_grad=True)
    upstream = torch.randn(4, 5)
    with simulate(layer, [x], scale="max"):
        layer(x).backward(upstream)
    torch.testing.assert_close(x.grad, upstream @ fake_rows(layer.weight))
    torch.testing.assert_close(layer.weight.grad, upstream.T @ fake(x.detach()))


@pytest.mark.parametrize("scale", ["best", "max"])
def test_fine_tuning_reaches_the_users_parameters_even_from_zero_and_stays(scale):
    layer, x, goal = nn.Linear(6, 5, bias=False), torch.randn(64, 6), torch.randn(5, 6)
    weight = nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), 1.0)
    with simulate(layer, [x], scale=scale):
        for _ in range(40):
            optimizer.zero_grad()
            (layer(x) - x @ goal.T).square().mean().backward()
            optimizer.step()
    assert layer.weight is weight
    assert (weight - goal).abs().max() < 0.05


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_rounded_layers(reentrant):
    model, x = net().eval(), images().requires_grad_()
    with simulate(model, [x], "int4", "int4"):
        (expected,) = torch.autograd.grad(model(x).square().sum(), x)
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        assert not torch.overrides.has_torch_function((x,))
    assert torch.equal(x.grad, expected)


def test_other_threads_and_inference_mode_round_too():
    model, x = net().eval(), images()
    with simulate(model, [x]), ThreadPoolExecutor(1) as pool:
        with torch.inference_mode():
            expected = model(x)
        assert torch.equal(pool.submit(model, x).result(), expected)
        model(x).sum().backward()
    assert not torch.equal(model(x), expected)


def test_a_copy_made_in_the_block_is_a_plain_model():
    model, x = net().eval(), images()
    with simulate(model, [x]):
        saved, twin = pickle.dumps(model), copy.deepcopy(model)
    assert b"trimnorm" not in saved
    assert torch.equal(pickle.loads(saved)(x), model(x))
    assert torch.equal(twin(x), model(x))


def test_blocks_nest_for_different_layers_only():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), torch.randn(4, 6)
    with simulate(model, [x], None):
        expected = model(x)
        with pytest.raises(UserError, match="already inside"), simulate(model[0], [x]):
            pass
        assert torch.equal(model(x), expected)
    with simulate(model[0], [x], None), simulate(model[1], [x], None):
        assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["fc"]}, "skip='fc' matches no linear or convolution layer; the nearest"),
        ({"skip": [3]}, "skip must be patterns"),
        ({"scale": "mse"}, '"best" or "max"'),
        ({"weights": "int3"}, "unknown format"),
        ({"weights": "float8_e5m3fnu"}, "no sign"),
        ({"like": "torchao"}, "like must be one of 'torchao-int8'"),
        ({"like": "mxfp4", "weights": "int4"}, "leave out activations, weights"),
        ({"weights": "nvfp4"}, "pass like='nvfp4'"),
        ({"model": nn.Conv2d(3, 3, 1), "like": "torchao-int8"}, "only linear layers, and Conv2d"),
        ({"block_size": 0}, "block_size"),
        ({"batches": []}, "batches is empty"),
        ({"batches": torch.ones(2, 3, 6, 6)}, r"pass \[x\]"),
        ({"batches": {"input": torch.ones(2, 3, 6, 6)}}, r"pass \[batches\]"),
        ({"model": nn.ReLU()}, "no linear or convolution layer"),
    ],
)
def test_a_mistake_is_named(options, message):
    options = {"model": net(), "batches": [images()]} | options
    with pytest.raises(UserError, match=message), simulate(**options):
        pass
    assert_released(options["model"])


@pytest.mark.parametrize("look", ["sensitivity", "inspect"])
def test_a_cache_that_grew_goes_back_together_with_its_length(look):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache(1)

        def cache(self, length):
            self.length = length
            self.register_buffer("table", torch.arange(length)[:, None], persistent=False)

        def forward(self, x):
            if x.shape[1] > self.length:
                self.cache(x.shape[1])
            return x + self.table[: x.shape[1]]

    model, x = nn.Sequential(Positions(), nn.Linear(6, 6)), torch.randn(4, 5, 6)
    expected = copy.deepcopy(model)(x)
    getattr(trimnorm, look)(model, [x])
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("like", [None, "onnxruntime-int8"])
def test_a_range_follows_inputs_that_grow_in_training_but_not_in_evaluation(like):
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)), torch.randn(40, 6)
    grown = {"0.weight": 9 * model[0].weight}
    expected = functional_call(model, grown, x)
    with simulate(model, [x], like=like):
        for _ in range(2):
            assert relative_error(functional_call(model, grown, x), expected) > 0.3
        functional_call(model, grown, x).sum().backward()
        assert relative_error(functional_call(model, grown, x), expected) < 0.03


@pytest.mark.parametrize("like", [None, "torchao-int8"])
def test_a_model_that_is_offloaded_to_disk_is_rounded_alike(tmp_path, like):
    def run(self, x):
        return F.linear(self.net(x), self.stack[1])

    model = Running(run, net=brittle(), stack=nn.Parameter(torch.randn(2, 4, 8)))
    x, results = torch.randn(32, 8), []
    for offloaded in False, True:
        if offloaded:
            accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
        with warnings.catch_warnings(record=True, action="always") as caught:
            with simulate(model, [x], like=like), torch.no_grad():
                results.append([model(x).tolist()])
            results[-1] += [sensitivity(model, [x], like=like).skip, len(caught)]
    assert results[0] == results[1]


def test_a_model_that_is_first_compiled_in_the_block_is_rounded():
    model, x = brittle(), torch.randn(32, 8)
    with simulate(model, [x], "int4", "int4"):
        assert torch.equal(model(x), torch.compile(model, backend="eager")(x))
