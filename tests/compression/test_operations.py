"""What is packed, what stays exact, and how well the gradient survives, beside stock PyTorch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trimnorm
from tests.compression.helpers import Around, compared, error, images, step
from trimnorm.compression import convolution


def wide(operation):
    """One input channel gives 32, so the exact input is next to nothing of what is kept."""
    return Around(operation, nn.Conv2d(1, 32, 3, padding=1)), 4 * torch.randn(4, 1, 16, 16)


CODED = {
    "conv": nn.Conv2d(32, 4, 3),
    "same": nn.Conv2d(32, 4, 2, padding="same"),
    "reflect": nn.Conv2d(32, 4, 3, padding=1, padding_mode="reflect"),
    "depthwise": nn.Conv2d(32, 32, 3, groups=32),
    "transposed": nn.ConvTranspose2d(32, 4, 2, 2),
    "1d": nn.Sequential(nn.Flatten(2), nn.Conv1d(32, 4, 3)),
    "3d": nn.Sequential(nn.Unflatten(3, (4, 4)), nn.Conv3d(32, 4, 3)),
    "linear": nn.Linear(16, 4),
    "batch": nn.BatchNorm2d(32),
    "frozen-batch": nn.BatchNorm2d(32).eval(),
    "instance": nn.InstanceNorm2d(32, affine=True),
    "group": nn.GroupNorm(4, 32),
    "layer": nn.Sequential(nn.Flatten(2), nn.LayerNorm(256)),
    "rms": nn.Sequential(nn.Flatten(2), nn.RMSNorm(256)),
    "gelu": nn.GELU(),
    "silu": nn.SiLU(inplace=True),
    "mish": nn.Mish(),
    "elu": nn.ELU(inplace=True),
    "prelu": nn.PReLU(),
    "glu": nn.GLU(1),
    "hardswish": nn.Hardswish(inplace=True),
    "squeeze-excite": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "swiglu": lambda x: F.silu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],
}
LOSSLESS = {
    "relu": F.relu,
    "relu_": torch.relu_,
    "leaky": nn.LeakyReLU(0.1, inplace=True),
    "relu6": nn.ReLU6(inplace=True),
    "hardtanh": nn.Hardtanh(-0.3, 0.7),
    "hardsigmoid": nn.Hardsigmoid(),
    "dropout": nn.Dropout(0.3),
    "masked_fill": lambda x: x.masked_fill(x > 1, 0),
    "max": nn.MaxPool2d(3, 2, 1),
    "max1d": lambda x: F.max_pool1d(x.flatten(2), 3, 1),
    "max3d": lambda x: F.max_pool3d(x.unflatten(3, (4, 4)), (2, 1, 2), ceil_mode=True),
    "max-last": lambda x: F.max_pool2d(x.contiguous(memory_format=torch.channels_last), [2]),
    "max-indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "adaptive-max": nn.AdaptiveMaxPool2d(3),
    "average": nn.AvgPool2d(2),
    "adaptive": nn.AdaptiveAvgPool2d(3),
    "frozen-conv": nn.Conv2d(32, 4, 3).requires_grad_(False),
}
EXACT = {
    "exp": lambda x: (x / 9).exp(),
    "div": lambda x: 1 / x,
    "softmax": nn.Softmax(1),
    "sigmoid": nn.Sigmoid(),
    "softplus": nn.Softplus(beta=100),
    "mul": lambda x: x * (x + 1),
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "float64": lambda x: F.gelu(x.double()),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CODED)
def test_coded_operations(name):
    model, x = wide(CODED[name])
    model.layer.bias.requires_grad_(False)  # a norm leaves it only rounding errors
    (fine, kept), (coarse, less) = compared(model, x), compared(model, x, bits=4)
    assert 0 < fine < 0.02
    assert fine < coarse < 0.35
    assert less < kept < 0.35


@pytest.mark.parametrize("name", LOSSLESS)
def test_masks_positions_and_shapes_lose_nothing(name):
    found, kept = compared(*wide(LOSSLESS[name]), bits=4)
    assert found == 0
    assert kept < 0.25


@pytest.mark.parametrize("name", EXACT)
def test_all_else_stays_exact_and_is_named(name):
    model, x = wide(EXACT[name])
    assert compared(model, x, bits=4) == (0, 1)
    assert name in str(step(model, x, 8).saved).replace("__rdiv__", "div")


def test_tensor_with_two_savers_is_packed_and_unpacked_once(monkeypatch):
    model, x = wide(nn.Sequential(nn.ReLU(), nn.Flatten(2), nn.Linear(256, 2)))
    calls, unpack = [], trimnorm.kernels.packing.Codes.unpack
    monkeypatch.setattr(
        trimnorm.kernels.packing.Codes, "unpack", lambda self: calls.append(1) or unpack(self)
    )
    saved = step(model, x, 8).saved
    assert saved.before == 33 * x.nbytes
    assert saved.after == x.nbytes + 32 * x.numel() * (1 + 8 / 128)
    assert calls == [1]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


@pytest.mark.parametrize("holder", [torch.sin, Square.apply])
@pytest.mark.parametrize("first", [True, False])
def test_one_exact_holder_keeps_a_tensor_from_being_packed(holder, first):
    operations = (holder, F.gelu) if first else (F.gelu, holder)
    assert compared(*wide(lambda x: operations[0](x) + operations[1](x))) == (0, 1)


def test_tensor_that_changes_between_two_savers_is_right_for_the_second():
    def operation(x):
        unused = F.gelu(x)
        return F.gelu(x.add_(2)) + 0 * unused.detach()

    assert 0 < compared(*wide(operation))[0] < 0.02


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_weights_their_casts_and_the_input_stay_exact(autocast, frozen):
    model = nn.utils.parametrizations.weight_norm(nn.Linear(128, 128))
    model.parametrizations.requires_grad_(not frozen)
    found = []
    for bits in 0, 4:
        x = torch.ones(128, 128).tril().cumsum(1).requires_grad_()
        with torch.autocast("cpu", enabled=autocast):
            found.append((step(model, x, bits).gradient, x.grad))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_small_part_of_a_large_tensor_is_copied_so_that_the_rest_can_go():
    found, kept = compared(*wide(lambda x: F.gelu(x[:, :, 0, 0])), bits=4)
    assert found < 1e-6
    assert kept < 0.05


def test_small_tensors_stay_exact():
    assert compared(Around(F.gelu), images(1)) == (0, 1)


@pytest.mark.parametrize("kind", ["channels-last", "tokens"])
def test_small_channels_keep_their_precision_beside_large_ones(kind):
    scales = torch.logspace(-3, 3, 32)
    if kind == "tokens":
        last, x = nn.Linear(32, 4), torch.randn(4, 100, 32)
    else:
        last, scales = nn.Conv2d(32, 4, 1), scales.view(32, 1, 1)
        x = torch.randn(4, 32, 10, 10).to(memory_format=torch.channels_last)
    model = Around(last, lambda x: x * scales)
    stock, ours = (step(model, x, bits).gradient[:128].view(4, 32) for bits in (0, 8))
    assert 0 < max(map(error, ours.T, stock.T)) < 0.05


def test_small_tokens_keep_their_precision_in_a_layer_norm():
    sizes = torch.logspace(-2, 2, 100).view(100, 1)
    model = Around(nn.LayerNorm(64), nn.Linear(64, 64, bias=False))
    assert 0 < compared(model, torch.randn(4, 100, 64) * sizes)[0] < 0.02


def test_small_tokens_keep_their_precision_if_a_linear_layer_saves_them_first():
    linear, norm = nn.Linear(64, 64), nn.LayerNorm(64)
    model = Around(lambda x: linear(x) + norm(x), nn.Linear(64, 64, bias=False))
    x = torch.randn(400, 64) * torch.logspace(-3, 0, 400).view(400, 1)
    found = []
    for bits in 0, 8:
        step(model, x.requires_grad_(), bits)
        found.append(x.grad)
        x.grad = None
    assert 0 < error(found[1], found[0]) < 0.02


@pytest.mark.parametrize(
    ("side", "layout"), [(4, torch.contiguous_format), (17, torch.channels_last)]
)
def test_small_samples_keep_their_precision_in_a_group_norm(side, layout):
    model = Around(nn.GroupNorm(2, 32), nn.Conv2d(3, 32, 1, bias=False))
    x = torch.randn(8, 3, side, side) * torch.tensor([100, 0.1]).repeat(4).view(8, 1, 1, 1)
    assert 0 < compared(model, x.contiguous(memory_format=layout))[0] < 0.02


@pytest.mark.parametrize("activation", [F.gelu, F.silu, F.mish, F.elu, F.selu, F.hardswish])
def test_masked_values_leave_an_activations_slope_at_their_neighbours(activation):
    found, kept = compared(*wide(lambda x: activation(x.masked_fill(x > 5, -1e4))))
    assert 0 < found < 0.02
    assert kept < 0.4


def test_activation_does_not_clamp_what_another_operation_saved():
    conv = nn.Conv2d(32, 32, 1)
    model, x = wide(lambda x: F.gelu(x) + F.elu(x) + conv(x))
    model.conv = conv
    assert 0 < compared(model, 10 * x)[0] < 0.02


def test_convolution_with_a_part_of_its_own_input_stays_exact():
    assert compared(*wide(lambda x: F.conv2d(x, x.detach()[:2, :, :3, :3]))) == (0, 1)


def test_multi_head_attention_packs_the_inputs_of_its_linear_layers():
    attention = nn.MultiheadAttention(64, 4, batch_first=True)
    model = Around(lambda x: attention(x, x, x, need_weights=False)[0], nn.Linear(4, 64))
    model.attention = attention
    found, kept = compared(model, torch.randn(2, 96, 4))  # as many tokens as in_proj has outputs
    assert 0 < found < 0.01
    assert kept < 0.9


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_inf_and_nan_reach_the_same_weights_as_in_stock(bad, bits):
    model, x = Around(nn.Conv2d(8, 4, 1), torch.clone), torch.randn(4, 8, 16, 16)
    x[1, 2, 3, 4] = bad
    stock, ours = (step(model, x, each).gradient.isfinite() for each in (0, bits))
    assert torch.equal(ours, stock)
    assert not ours.all()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "name", ["conv", "same", "reflect", "depthwise", "transposed", "1d", "3d", "frozen-conv"]
)
def test_convolutions_backward_in_parts_is_the_whole_ones(name, autocast, monkeypatch):
    monkeypatch.setattr(convolution, "_BYTES_PER_THREAD", 1)
    model = Around(nn.Sequential((CODED | LOSSLESS)[name], nn.ReLU(inplace=True)))
    model.layer = nn.Conv2d(2, 32, 1)
    with torch.autocast("cpu", enabled=autocast):
        assert compared(model, torch.randn(9, 2, 16, 16))[0] < 0.02


def test_backward_in_parts_has_a_double_backward_and_runs_under_vmap(monkeypatch):
    monkeypatch.setattr(convolution, "_BYTES_PER_THREAD", 1)
    model, x = nn.Conv2d(2, 2, 1).double(), torch.randn(4, 2, 3, 3).double().requires_grad_()
    with trimnorm.compress(model):
        assert "InParts" in model(x).grad_fn.name()
        inputs, function = (x, *model.parameters()), lambda x, *_: model(x)
        assert torch.autograd.gradcheck(function, inputs, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, inputs)
