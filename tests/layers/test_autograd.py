"""The layers under autograd's less usual modes."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

import trimnorm
from tests.kernels import oracle
from tests.kernels.harness import assert_close, with_tails
from trimnorm.bench.memory import saved_bytes
from trimnorm.functional import filtered_batch_norm

ACTIVATIONS = [None, "relu", "silu"]


def test_several_forward_passes_then_one_backward(on):
    inputs = [with_tails(8, 3, 4, 4).to(on.device).requires_grad_() for _ in range(3)]
    layer, grad = on.layer(inputs[0]), torch.randn(8, 3, 4, 4, device=on.device)
    with trimnorm.backend(on.backend):
        total = layer.eval()(inputs[0]) + layer.train()(inputs[1]) + layer(inputs[2])
    total.backward(grad)
    for x in inputs[1:]:
        assert_close(x.grad, oracle.formula(x, grad=grad).grads["x"], 1e-5)


@pytest.mark.parametrize("activation", [None, "relu"])
def test_in_place_relu_after_the_layer(on, activation):
    x, grad = with_tails(8, 3, 4, 4).to(on.device).requires_grad_(), torch.randn(8, 3, 4, 4)
    with trimnorm.backend(on.backend):
        on.layer(x, activation=activation)(x).relu_().backward(grad.to(on.device))
    assert_close(x.grad, oracle.formula(x, grad=grad, activation="relu").grads["x"], 1e-5)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_behaves_as_with_the_stock_layer(on, reentrant):
    x, grad = with_tails(8, 3, 4, 4).to(on.device), torch.randn(8, 3, 4, 4, device=on.device)
    found = []
    for norm in nn.BatchNorm2d(3, device=on.device), on.layer(x, threshold=None):
        model, leaf = nn.Sequential(norm, nn.Tanh()), x.clone().requires_grad_()
        with trimnorm.backend(on.backend):
            checkpoint(model, leaf, use_reentrant=reentrant).backward(grad)
        found.append((leaf.grad, norm.weight.grad, norm.state_dict()))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("floor", [0.0, 0.6])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives(backend, activation, floor):
    def function(x, weight, bias, residual):
        keywords = {"threshold": 1.5, "variance_floor": floor, "activation": activation}
        with trimnorm.backend(backend):
            return filtered_batch_norm(
                x, None, None, weight, bias, True, target_mean=0.5, residual=residual, **keywords
            )

    shapes = (7, 2), (2,), (2,), (7, 2)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradient_with_a_graph_equals_the_plain_one(on, activation):
    x = with_tails(8, 3, 4, 4).to(on.device).requires_grad_()
    layer = on.layer(x, activation=activation)
    with trimnorm.backend(on.backend):
        y = layer(x, residual=x)
    inputs, grad = [x, *layer.parameters()], torch.randn_like(x)
    plain = torch.autograd.grad(y, inputs, grad, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(y, inputs, grad, create_graph=True), plain)


@pytest.mark.parametrize(
    "layer",
    [trimnorm.FilteredBatchNorm2d(4, track_running_stats=False), trimnorm.FilteredGroupNorm(2, 4)],
)
def test_torch_func_equals_a_loop(layer):
    def loss(parameters, x):
        return torch.func.functional_call(layer, parameters, x).sin().mean()

    parameters, batches = dict(layer.named_parameters()), with_tails(3, 6, 4, 4, 4)
    got = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, batches)
    for i, x in enumerate(batches):
        want = torch.autograd.grad(loss(parameters, x), list(parameters.values()))
        torch.testing.assert_close([gradient[i] for gradient in got.values()], list(want))


def test_forward_mode_derivative():
    layer = trimnorm.FilteredBatchNorm1d(2, threshold=1.5, dtype=torch.float64)
    x = torch.randn(9, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(layer, [x], check_forward_ad=True)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_only_an_activation_after_a_residual_saves_a_second_tensor(on, activation, add):
    x = torch.randn(32, 4, 7, 7, device=on.device, requires_grad=True)
    layer, residual = on.layer(x, activation=activation), copy.deepcopy(x) if add else None
    with trimnorm.backend(on.backend):
        saved = saved_bytes(lambda: layer(x, residual))
    assert saved / x.nbytes == pytest.approx(2 if add and activation else 1, abs=0.02)


def test_saved_memory_counts_the_statistics():
    x = torch.randn(32, 4, 7, 7, requires_grad=True)
    layer = trimnorm.FilteredBatchNorm2d(4, affine=False)
    with trimnorm.backend("reference"):
        assert saved_bytes(lambda: layer(x)) == x.nbytes + 8 * 4 * 8  # 8 rows of 4 float64


def test_checkpointing_keeps_the_cumulative_average():
    layers = nn.BatchNorm1d(3, momentum=None), trimnorm.FilteredBatchNorm1d(3, momentum=None)
    for x in torch.rand(3, 40, 3) + torch.arange(3).view(3, 1, 1):
        for layer in layers:
            checkpoint(layer, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))


def test_gradient_that_is_a_lazy_zero(on):
    x = with_tails(8, 3, 4, 4).to(on.device).requires_grad_()
    with trimnorm.backend(on.backend):
        torch.sgn(on.layer(x)(x)).sum().backward()
    assert not x.grad.any()


def test_gradient_penalty_of_an_l1_loss_is_the_stock_layers():
    x, found = with_tails(40, 3).double().requires_grad_(), []
    for layer in nn.BatchNorm1d(3), trimnorm.FilteredBatchNorm1d(3, threshold=None):
        (grad,) = torch.autograd.grad(layer.double()(x).abs().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), [x, layer.weight]))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("back_as", [torch.float32, torch.bfloat16])
def test_saved_tensor_hook_may_change_the_dtype(on, back_as):
    x, grad = with_tails(2, 8, 3, 4, 4).bfloat16().float()
    want = on.run(x, grad, x, activation="silu")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t.to(back_as)):
        got = on.run(x, grad, x, activation="silu")
    assert_close(got.grads["x"], want.grads["x"].cpu(), 8e-3)


@pytest.mark.parametrize("place", range(4), ids=["x", "weight", "residual", "grad"])
@pytest.mark.parametrize("kind", ["subclass", "lazy negation"])
def test_tensor_whose_address_does_not_hold_its_values(kind, place):
    def step(x, weight, residual, grad):
        bias = torch.zeros(3, requires_grad=True)
        y = filtered_batch_norm(
            x, None, None, weight, bias, True, residual=residual, activation="relu"
        )
        return y + 0, torch.autograd.grad(y, bias, grad)[0] + 0

    tensors = [with_tails(40, 3), torch.randn(3), torch.randn(40, 3), torch.randn(40, 3)]
    want = step(*tensors)
    plain = tensors[place]
    tensors[place] = AsyncCollectiveTensor(plain) if kind == "subclass" else torch._neg_view(-plain)
    torch.testing.assert_close(step(*tensors), want)
