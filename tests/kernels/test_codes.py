"""A norm that saves codes in place of its input, beside the same norm when it saves the input."""

import gc
import math
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import trimnorm
from tests.kernels.harness import DENSE, channels_last, with_tails
from trimnorm.kernels import block, route
from trimnorm.kernels.contract import Inputs, Settings


class Block:
    """Takes every input, and leaves other saved tensors exact."""

    def __init__(self, bits):
        self.bits, self.nbytes, self.rebuild, self.packed = bits, None, None, 0

    def accepts(self, x):
        return True

    def replaced(self, x, nbytes):
        self.nbytes = nbytes

    def rebuilds(self, y, rebuild):
        self.rebuild = rebuild

    def pack(self, tensor):
        self.packed += 1
        return tensor.detach()

    def unpack(self, packed):
        return packed


@pytest.fixture
def coding(on):
    if on.backend == "reference":
        pytest.skip("the specification stays exact")
    return on


def make(harness, x, groups=0, weight=None, bias=None, **settings):
    channels = x.shape[1]
    layer = harness.layer(x, **settings)
    if groups:
        layer = trimnorm.FilteredGroupNorm(groups, channels, device=harness.device, **settings)
    with torch.no_grad():  # every other γ is negative
        layer.weight.copy_(torch.linspace(0.5, 2, channels) * (-1) ** torch.arange(channels))
        layer.bias.copy_(torch.linspace(-1, 1, channels))
        for parameter, values in (layer.weight, weight), (layer.bias, bias):
            if values is not None:
                parameter.copy_(torch.tensor(values))
    return layer


def both(harness, x, bits, residual=None, layout=None, **settings):
    """One step with codes and one without, which must agree bit for bit going forward."""
    grad, opened = (torch.randn(x.shape) + 0.05).to(x.dtype), Block(bits)
    exact = harness.run(x, grad, residual, layer=make(harness, x, **settings), layout=layout)
    token = block.current.set(opened)
    try:
        got = harness.run(x, grad, residual, layer=make(harness, x, **settings), layout=layout)
    finally:
        block.current.reset(token)
    results = [(each.y, each.layer.state_dict()) for each in (got, exact)]
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    errors = {name: error(got.grads[name], exact.grads[name]) for name in exact.grads}
    return SimpleNamespace(y=got.y, grads=got.grads, exact=exact.grads, errors=errors, block=opened)


def error(got, want):
    got, want = got.cpu().double(), want.cpu().double()
    return float((got - want).norm() / want.norm())


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize(("bits", "limit"), [(8, 0.02), (4, 0.3)])
@pytest.mark.parametrize("groups", [0, 3])
def test_gradients_and_rebuilt_output_are_close(coding, groups, bits, limit, layout):
    x = with_tails(3, 21, 15, 15, share=0.002) + 3  # odd rows and planes, so codes are padded
    got = both(coding, x, bits, layout=layout, groups=groups, activation="relu")
    rebuilt = got.block.rebuild().cpu()
    assert 0 < got.errors["x"] < limit / 4
    assert got.errors["weight"] < limit
    assert got.errors["bias"] < 1e-6  # the mask is exact
    assert error(rebuilt, got.y) < limit
    assert torch.equal(rebuilt > 0, got.y > 0)
    assert rebuilt.stride() == got.y.stride()
    assert got.block.nbytes < 1.05 * x.numel() * bits / 8 + 40 * 63


@pytest.mark.parametrize("layout", DENSE)
def test_large_call_on_several_threads(coding, layout):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        got = both(coding, torch.randn(9, 19, 21, 21), 4, layout=layout, activation="relu")
    finally:
        torch.set_num_threads(before)
    assert torch.equal(got.block.rebuild().cpu() > 0, got.y > 0)
    assert error(got.block.rebuild(), got.y) < 0.12


@pytest.mark.parametrize("activation", ["relu6", "leaky_relu"])
def test_every_kink_lies_on_a_border(coding, activation):
    got = both(coding, torch.randn(8, 2, 900), 4, activation=activation, weight=[4.0, -3.0])
    assert got.errors["bias"] < 1e-6


@pytest.mark.parametrize("activation", [None, "hardswish", "silu"])
def test_other_activations_are_close(coding, activation):
    got = both(coding, torch.randn(8, 6, 300), 8, activation=activation, threshold=None)
    assert max(got.errors.values()) < 0.02
    assert error(got.block.rebuild(), got.y) < 0.01


def test_bfloat16_comes_back_as_bfloat16(coding):
    got = both(coding, torch.randn(8, 6, 300).bfloat16(), 8, activation="relu")
    assert got.block.rebuild().dtype == got.grads["x"].dtype == torch.bfloat16
    assert max(got.errors.values()) < 0.02


@pytest.mark.parametrize(("activation", "packed"), [(None, 0), ("relu", 1), ("relu6", 0)])
def test_after_a_residual_the_block_packs_only_what_keeps_the_mask(coding, activation, packed):
    x = torch.randn(8, 6, 300)
    got = both(coding, x, 8, torch.randn_like(x), activation=activation)
    assert (got.block.rebuild, got.block.packed) == (None, packed)
    assert got.errors["weight"] < (0.1 if activation == "relu6" else 0.02)
    if activation != "relu6":
        assert torch.equal(got.grads["residual"], got.exact["residual"])


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("packed", [False, True])
def test_backward_overwrites_no_output_that_is_needed_again(layout, packed):
    x = layout(torch.randn(8, 6, 300)).requires_grad_()
    norm, grad, opened = trimnorm.FilteredBatchNorm1d(6, activation="relu"), x.cos(), Block(8)
    if packed:
        opened.unpack = torch.clone
    token = block.current.set(opened)
    y = norm(x.sin(), residual=x)
    block.current.reset(token)
    want = y.detach().clone()
    first, second = (torch.autograd.grad(y, x, grad, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(y, want)
    assert torch.equal(first, second)
    exact = torch.autograd.grad(norm(x.sin(), residual=x), x, grad)[0]
    assert error(first, exact) < 0.01


@pytest.mark.parametrize("floor", [0.0, 0.01])
@pytest.mark.parametrize("wild", [1e3, -1e3, 1e7, -1e7])
def test_wild_value_does_not_spoil_its_channel(coding, wild, floor):
    x = torch.randn(8, 2, 1000)
    x[3, :, 7] = wild
    got = both(coding, x, 8, activation="relu", variance_floor=floor, bias=[0.3, 0.3])
    rebuilt = got.block.rebuild().cpu()
    assert got.errors["weight"] < 0.02
    assert error(rebuilt[3, :, 7], got.y[3, :, 7]) < 1e-4
    assert (rebuilt - got.y)[4:].square().mean().sqrt() < 0.2  # one step over the range gives 10⁴


def test_channel_that_never_meets_the_kink_or_never_varies(coding):
    x = torch.randn(8, 6, 300)
    x[:, 4], x[:, 5] = 7.0, 1e4 + x[:, 5] / 100
    parameters = {
        "weight": [0.0, 0.0, 1e-9, 1.0, 1.0, 1.0],
        "bias": [0.0, 1.0, -1.0, 9.0, 0.0, 0.1],
    }
    got = both(coding, x, 8, activation="relu", **parameters)
    assert torch.equal(got.block.rebuild().cpu() > 0, got.y > 0)
    assert max(got.errors.values()) < 0.02


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_value_that_is_not_finite_reaches_the_gradient_of_its_channel_alone(coding, bad):
    x = torch.randn(8, 3, 100)
    x[2, 1, 5] = bad
    got = both(coding, x, 8, activation="relu")
    for name in "x", "weight":
        assert torch.equal(got.grads[name].isfinite(), got.exact[name].isfinite())
    assert torch.equal(got.block.rebuild().cpu().isnan(), got.y.isnan())


@pytest.mark.parametrize("layout", DENSE)
def test_synchronised_norm_writes_and_reads_codes(coding, layout, monkeypatch):
    def all_gather(parts, own, group):  # two ranks with the same batch
        for part in parts:
            part.copy_(own)

    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "all_reduce", lambda sums, group: sums.mul_(2))
    x = layout(with_tails(4, 3, 100)).to(coding.device).requires_grad_()
    grad, settings = torch.randn_like(x) + x.detach() / 4, Settings(4.0, 1e-5, activation="relu")

    def gradient(opened):
        token = block.current.set(opened)
        with trimnorm.backend(coding.backend):
            y, _ = route.normalise(Inputs(x), settings, group=SimpleNamespace(size=lambda: 2))
        block.current.reset(token)
        return torch.autograd.grad(y, x, grad)[0]

    assert 0 < error(gradient(Block(8)), gradient(None)) < 0.02


def test_input_is_freed_after_forward_and_codes_after_backward(coding):
    x, opened = torch.randn(8, 3, 100, device=coding.device, requires_grad=True), Block(8)
    token, doubled = block.current.set(opened), 2 * x
    with trimnorm.backend(coding.backend):
        y = make(coding, x)(doubled)
    block.current.reset(token)
    memory, codes = weakref.ref(doubled.untyped_storage()), weakref.ref(y.grad_fn.saved_tensors[4])
    opened.rebuild = doubled = None
    gc.collect()
    assert (memory(), codes() is None) == (None, False)
    y.sum().backward()
    assert codes() is None


@pytest.mark.parametrize("groups", [0, 2])
def test_gradient_penalty_reaches_the_input(coding, groups):
    x, grad = (channels_last(each).to(coding.device) for each in torch.randn(2, 4, 4, 12, 12))

    def penalty_gradient(opened):
        leaf, token = x.clone().requires_grad_(), block.current.set(opened)
        with trimnorm.backend(coding.backend):
            y = make(coding, x, groups, activation="silu", threshold=None)(leaf)
        block.current.reset(token)
        (first,) = torch.autograd.grad(y, leaf, grad, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)[0]

    assert 0 < error(penalty_gradient(Block(8)), penalty_gradient(None)) < 0.03


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("groups", [0, 6])
def test_mask_of_the_filter_is_exact(coding, groups, layout):
    # Under a constant gradient a kept value's is about 0, and a dropped one's is about γ/σ.
    x, opened = torch.randn(4, 12, 20, 20), Block(4)
    settings = {"threshold": 1.5, "weight": [1.0] * 6 + [-1.0] * 6}
    settings["bias"] = torch.linspace(-3, 3, 12).tolist()  # the kink within the bounds, and beyond
    exact = coding.run(x, layer=make(coding, x, groups, **settings), layout=layout).grads["x"]
    token = block.current.set(opened)
    got = coding.run(x, layer=make(coding, x, groups, **settings), layout=layout).grads["x"]
    block.current.reset(token)
    assert 0.1 < (exact.abs() > 0.8).float().mean() < 0.2
    assert torch.equal(got.abs() > 0.8, exact.abs() > 0.8)
