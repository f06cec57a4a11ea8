"""The layers under the rest of PyTorch: compilers, exporters and copies."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import trimnorm
from tests.kernels import oracle
from tests.kernels.harness import DENSE, assert_close, sliced, with_tails
from trimnorm.kernels import op

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


class Network(nn.Module):
    def __init__(self, **keywords):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1, bias=False)
        self.scaled = trimnorm.FilteredBatchNorm2d(4, target_mean=0.5, target_std=2.0, **keywords)
        self.fused = trimnorm.FilteredBatchNorm2d(4, activation="relu", threshold=2.0, **keywords)
        self.group = trimnorm.FilteredGroupNorm(2, 4, activation="silu")

    def forward(self, x):
        return self.group(self.fused(self.scaled(self.conv(x)).tanh(), residual=x))


def trained(**keywords):
    model = Network(**keywords)
    model(with_tails(8, 4, 6, 6))
    return model


def step(model, x):
    y = model(x)
    return y, torch.autograd.grad(y.sin().mean(), list(model.parameters()))


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("backend", "momentum", "layout"), [("inductor", None, DENSE[1]), ("aot_eager", 0.1, DENSE[0])]
)
def test_compiles_whole_and_once_in_training_and_eval(backend, momentum, layout, device):
    eager = Network(momentum=momentum).to(device)
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True, backend=backend)
    for number in range(4):
        x = layout(with_tails(8, 4, 6, 6).to(device))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(step(compiled, x), step(eager, x))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    for got, want in zip(trimnorm.status(compiled), trimnorm.status(eager), strict=True):
        assert (got.steps, got.dropped) == (4, pytest.approx(want.dropped))
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(x), eager.eval()(x))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_compiler_may_choose_the_layout(device, monkeypatch):
    eager = Network().to(device)
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True, options={"force_layout_optimization": True})
    x = with_tails(8, 4, 6, 6).to(device)
    expected = step(eager, x)

    planar, choose = [], op.dispatch.choose

    def watched(x, forced):
        planar.append(x.is_contiguous())
        return choose(x, forced)

    monkeypatch.setattr(op.dispatch, "choose", watched)
    found = step(compiled, x)
    torch.testing.assert_close(found, expected)
    assert found[0].stride() == expected[0].stride()
    assert not planar[0]  # the convolution's output arrives without a copy back to NCHW


@pytest.mark.slow
def test_compiles_with_dynamic_shapes():
    eager = Network()
    compiled = torch.compile(
        copy.deepcopy(eager), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for batch, side in (8, 6), (5, 7):
        x = with_tails(batch, 4, side, side)
        torch.testing.assert_close(step(compiled, x), step(eager, x))


@pytest.mark.parametrize(
    ("layout", "activation", "affine", "groups"),
    [
        (DENSE[0], None, False, 0),
        (DENSE[1], "relu", True, 0),
        (sliced, "silu", True, 0),
        (DENSE[1], "gelu", True, 3),
    ],
)
def test_operator_passes_opcheck(layout, activation, affine, groups):
    x, residual = (layout(with_tails(4, 3, 5, 2)).requires_grad_() for _ in range(2))
    weight, bias = (torch.randn(3, requires_grad=True) if affine else None for _ in range(2))
    constants = [2.0, 1e-5, 0.5, 2.0, 0.01], activation, None, None, groups
    torch.library.opcheck(op.filtered_norm, (x, weight, bias, residual, *constants))


@pytest.mark.parametrize("training", [False, True])
def test_export_holds_only_torchs_own_operators(training):
    model, x = trained().train(training), with_tails(5, 4, 6, 6)
    batch = {"x": {0: torch.export.Dim("batch", min=2)}}
    program = torch.export.export(
        copy.deepcopy(model), (torch.randn(8, 4, 6, 6),), dynamic_shapes=batch
    )
    assert not any("trimnorm" in str(node.target) for node in program.graph.nodes)
    exported = program.module()
    torch.testing.assert_close(exported(x), model(x))
    torch.testing.assert_close(exported.scaled.running_mean, model.scaled.running_mean)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_runtime_gives_the_eval_outputs(dynamo, tmp_path):
    import onnxruntime

    model, x, path = trained().eval(), with_tails(8, 4, 6, 6), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (torch.randn(8, 4, 6, 6),), path, input_names=["x"], dynamo=dynamo)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x).detach(), 1e-4)


def test_folds_into_the_convolution_before_it():
    model, x = trained().eval(), torch.randn(2, 4, 6, 6)
    folded = fuse_conv_bn_eval(model.conv, model.scaled)
    assert_close(folded(x), model.scaled(model.conv(x)).detach(), 1e-5)


def test_fx_keeps_each_layer_as_one_node_that_follows_the_mode():
    model, x = trained(), with_tails(8, 4, 6, 6)
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    for training in True, False:
        torch.testing.assert_close(traced.train(training)(x), model.train(training)(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_traced_torchscript_gives_the_eval_outputs():
    model, x, file = trained().eval(), with_tails(8, 4, 6, 6), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, torch.randn_like(x)), file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(x), model(x))


def test_update_bn_averages_the_filtered_statistics():
    layer = trimnorm.FilteredBatchNorm2d(3, target_mean=0.5, target_std=2.0)
    batches = [with_tails(8, 3, 4, 4) + i for i in range(3)]
    torch.optim.swa_utils.update_bn(batches, layer)
    found = [oracle.formula(batch) for batch in batches]
    mean, var = sum(f.mean for f in found) / 3, sum(f.var for f in found) / 3
    want = 2 * (batches[0] - mean.view(3, 1, 1)) / (var.view(3, 1, 1) + 1e-5).sqrt() + 0.5
    assert_close(layer.eval()(batches[0]), want, 1e-5)
    assert layer.momentum == 0.1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copy_is_equal_and_independent(duplicate):
    model, x = trained(), with_tails(8, 4, 6, 6)
    twin = duplicate(model)
    got = step(twin, x)
    assert [record.steps for record in trimnorm.status(model)] == [1, 1, 1]
    torch.testing.assert_close(got, step(model, x), rtol=0, atol=0)


def test_meta_device_gives_shapes_and_can_be_materialised():
    with torch.device("meta"):
        model = Network()
        y, _ = step(model, torch.empty(8, 4, 6, 6))
    assert (y.shape, y.is_meta) == ((8, 4, 6, 6), True)
    real, x = trained(), with_tails(8, 4, 6, 6)
    model.to_empty(device="cpu").load_state_dict(real.state_dict())
    assert torch.equal(model(x), real(x))


def test_training_step_never_reads_a_value_on_the_host():
    with torch._subclasses.FakeTensorMode():  # no values, so any read raises
        model, x = Network(momentum=None), torch.empty(8, 4, 6, 6)
        assert step(model, x)[0].shape == x.shape


def test_dispatch_mode_sees_the_operator():
    seen = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **kwargs or {})

    model, x = trained(), with_tails(8, 4, 6, 6)
    want = step(copy.deepcopy(model), x)
    with Record():
        got = step(model, x)
    torch.testing.assert_close(got, want)
    assert seen.count("trimnorm::filtered_norm_backward") == 3
    assert trimnorm.status(model)[0].steps == 2


def test_autocast_keeps_the_statistics_in_float32():
    model, x = Network(), with_tails(8, 4, 6, 6)
    want = copy.deepcopy(model).scaled(model.conv(x))
    with torch.autocast("cpu", torch.bfloat16):
        got = model.scaled(model.conv(x))
    assert (got.dtype, model.scaled.running_var.dtype) == (torch.bfloat16, torch.float32)
    assert (got - want).abs().median() < 0.02


@pytest.mark.slow
def test_compiles_whole_with_checkpointing_and_a_numpy_momentum():
    eager, x = Network(momentum=np.float64(0.3)), with_tails(8, 4, 6, 6)
    model = copy.deepcopy(eager)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def loss(x):
        return checkpoint(model, x, use_reentrant=False).sin().mean()

    torch.testing.assert_close(
        torch.autograd.grad(loss(x), list(model.parameters())), step(eager, x)[1]
    )
    assert all(record.filtering for record in trimnorm.status(model))


def test_fx_runs_a_hook_once():
    model, x = trained(), with_tails(8, 4, 6, 6)
    model.fused.register_forward_hook(lambda layer, inputs, output: 2 * output + 1)
    traced = torch.fx.symbolic_trace(copy.deepcopy(model))
    for training in True, False:
        torch.testing.assert_close(traced.train(training)(x), model.train(training)(x))
