"""Each recipe against the runtime that it is named after."""

import copy

import pytest
import torch
from torch import nn
from torchao.prototype.mx_formats.inference_workflow import MXDynamicActivationMXWeightConfig
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization import (
    Int8DynamicActivationInt8WeightConfig,
    IntxWeightOnlyConfig,
    PerGroup,
    quantize_,
)
from torchao.quantization.quantize_.common import KernelPreference

from tests.simulation.models import Conv1D, Running, brittle, relative_error
from trimnorm import sensitivity, simulate
from trimnorm.simulation import conv1d_to_linear

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FLOAT4 = torch.float4_e2m1fn_x2
CONFIGS = {
    "torchao-int8": Int8DynamicActivationInt8WeightConfig(set_inductor_config=False),
    "torchao-int4": IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
    "mxfp4": MXDynamicActivationMXWeightConfig(32, FLOAT4, FLOAT4, KernelPreference.EMULATED),
}


def through_nvfp4(x):
    """torchao multiplies in this format only on a Blackwell GPU, but it rounds anywhere."""
    rows, scale = x.detach().flatten(0, -2), per_tensor_amax_to_scale(x.abs().max())
    return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale).dequantize(x.dtype).view_as(x)


def in_torchao(model, like, **options):
    model = copy.deepcopy(model)
    if like in CONFIGS:
        quantize_(model, CONFIGS[like], **options)
        return model
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = through_nvfp4(layer.weight)
            layer.register_forward_pre_hook(lambda _, args: through_nvfp4(args[0]))
    return model


@pytest.mark.parametrize(
    ("like", "dtype"),
    [
        (like, dtype)
        for like in (*CONFIGS, "nvfp4")
        for dtype in (torch.float32, torch.bfloat16)
        if (like, dtype) != ("mxfp4", torch.float32)  # torchao refuses it
    ],
)
@torch.no_grad()
def test_a_deep_model_gives_what_torchao_gives(like, dtype):
    blocks = [(nn.LayerNorm(64), nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)) for _ in range(4)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to(dtype)
    x = (torch.randn(4, 16, 64) * torch.randn(64).exp()).to(dtype)
    real = in_torchao(model, like)(x)
    with simulate(model, [x], like=like):
        ours = model(x)
    assert relative_error(ours, real) < 0.02 * relative_error(real, model(x))


@pytest.mark.parametrize("like", [*CONFIGS, "nvfp4"])
def test_gradients_pass_and_zeros_and_nans_stay(like):
    layer, x = nn.Linear(32, 16), torch.randn(4, 32, requires_grad=True)
    with simulate(layer, [x], like=like):
        with torch.no_grad():
            expected = layer(x)
        (found := layer(x)).relu_().sum().backward()
        assert torch.equal(found, expected.relu())
        assert torch.equal(layer(0 * x), layer.bias.expand(4, 16))
        assert layer(x.index_fill(1, torch.tensor(0), torch.nan)).isnan().all()
        assert layer(x[:0]).shape == (0, 16)
    assert relative_error(layer.weight.grad, (found > 0).float().T @ x) < 0.2


@torch.no_grad()
def test_what_torchao_passes_over_is_named_and_not_rounded():
    model = nn.Sequential(
        nn.Conv1d(4, 4, 1), nn.TransformerEncoderLayer(32, 2, 32, batch_first=False)
    ).eval()
    x = torch.randn(3, 4, 32)
    real = in_torchao(model, "torchao-int4")(x)
    named = r"only linear layers.* 0 \(Conv1d\), 1.self_attn.in_proj .* 1.self_attn.out_proj"
    with pytest.warns(UserWarning, match=named), simulate(model, [x], like="torchao-int4"):
        ours = model(x)
    assert relative_error(ours, real) < 0.02 * relative_error(real, model(x))


@torch.no_grad()
def test_skip_serves_as_torchaos_filter_with_odd_sizes_and_shared_layers():
    frail = brittle(32, width=32)
    frail[1].weight[:, 1] *= 30
    frail[0].weight[1] = frail[0].bias[1] = 0
    parts = {"frail": frail, "again": frail[1], "head": nn.Linear(32, 4)}
    model, x = Running(lambda self, x: self.head(self.frail(x)), **parts), torch.randn(64, 8)
    with pytest.warns(UserWarning, match=r"multiples of \(1, 32\).* frail.0 "):
        found = sensitivity(model, [x], like="torchao-int4", tolerance=0.2)
    assert found.skip == ["frail.0", "frail.1", "again"]

    def chosen(layer, name):
        return isinstance(layer, nn.Linear) and name not in found.skip

    real = in_torchao(model, "torchao-int4", filter_fn=chosen)(x)
    with simulate(model, [x], like="torchao-int4", skip=found.skip):
        torch.testing.assert_close(model(x), real)


@torch.no_grad()
def test_hugging_faces_conv1d_is_simulated_as_the_linear_layer_that_it_can_become():
    model, x = nn.Sequential(Conv1D(8, 6), Conv1D(5, 8)), torch.randn(4, 6)
    expected = model(x)
    hint = pytest.warns(UserWarning, match="conv1d_to_linear")
    with hint, simulate(model, [x], like="torchao-int8"):
        ours = model(x)
    torch.testing.assert_close(conv1d_to_linear(model)(x), expected)
    assert torch.equal(ours, in_torchao(model, "torchao-int8")(x))


def test_zero_points_are_those_of_torchs_observer():
    layer, x = nn.Linear(6, 6, bias=False), torch.randn(40, 6) + 1.5
    nn.init.eye_(layer.weight)
    scale = (x.max() - x.min()).item() / 255
    expected = torch.fake_quantize_per_tensor_affine(
        2 * x, scale, round(-x.min().item() / scale), 0, 255
    )
    with simulate(layer, [x], like="onnxruntime-int8"):
        torch.testing.assert_close(layer(2 * x), expected)
