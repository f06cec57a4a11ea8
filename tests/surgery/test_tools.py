"""Converted models in the hands of PyTorch's other tools."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from tests.surgery.models import TARGET, ZOO, assert_close, images, small_cnn, train_output, trained
from trimnorm.surgery import convert, revert, status

SOME = ["chain", "torchvision-basic", "timm-bottleneck", "timm-efficientnet"]


@pytest.fixture(params=SOME)
def case(request):
    """A converted and fused model in eval mode, an input, and the stock model's output."""
    model, x = trained(ZOO[request.param]()), images(2, 64)
    expected = model(x).detach()
    return convert(model, fuse=True, **TARGET), x, expected


def test_copies_compute_the_same_and_revert(case):
    model, x, expected = case
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(train_output(clone, x), train_output(model, x))
        assert_close(revert(clone)(x), expected)
    assert_close(model(x), expected)


@pytest.mark.slow
def test_compiles_to_one_graph_in_both_modes(case):
    model, x, expected = case
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(x), expected)
    expected = train_output(model, x)
    assert_close(compiled.train()(x), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x).sum().backward()
    assert {layer.steps for layer in status(model)} == {2}


def test_exports(case):
    model, x, expected = case
    assert_close(torch.export.export(model, (x,)).module()(x), expected)
    assert_close(torch.jit.trace(model, (x,), check_trace=False)(x), expected)


def test_fx_graph_follows_train_and_eval(case):
    model, x, expected = case
    traced = fx.symbolic_trace(nn.Sequential(model))  # so that convert's hook is traced too
    assert_close(traced(x), expected)
    assert_close(train_output(traced, x), train_output(model, x))


def test_trace_of_a_fused_model_reverts():
    model, x = convert(trained(ZOO["torchvision-basic"]()), fuse=True, **TARGET), images()
    expected, traced = model(x), fx.symbolic_trace(model.train())
    assert_close(revert(traced).eval()(x), expected)


@pytest.mark.slow
def test_compiled_training_is_fused():
    model, graphs = convert(ZOO["torchvision-basic"](), fuse=True), []
    torch.compiler.reset()
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(
        images()
    )
    [graph] = graphs
    norms = [node for node in graph.graph.nodes if "filtered_norm" in str(node.target)]
    assert sum("relu" in node.args for node in norms) == 5
    assert not any("relu" in str(node.target) for node in graph.graph.nodes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["chain", "timm-basic", "timm-efficientnet"])
def test_onnx_gives_the_eval_outputs(name, tmp_path):
    import onnxruntime

    model, x = convert(ZOO[name](), fuse=name != "chain", **TARGET), images(2, 64)
    trained(model)
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(
        tmp_path / "model.onnx", providers=["CPUExecutionProvider"]
    )
    assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), model(x))


@pytest.mark.parametrize(
    ("first", "norm", "fold", "shape"),
    [
        (nn.Conv1d(3, 4, 3), nn.BatchNorm1d, fuse_conv_bn_eval, (8, 3, 9)),
        (nn.Conv2d(3, 4, 3), nn.BatchNorm2d, fuse_conv_bn_eval, (8, 3, 9, 9)),
        (nn.Conv3d(3, 4, 3), nn.BatchNorm3d, fuse_conv_bn_eval, (8, 3, 4, 4, 4)),
        (nn.Linear(3, 4), nn.BatchNorm1d, fuse_linear_bn_eval, (40, 3)),
    ],
)
def test_norm_folds_into_the_layer_before_it(first, norm, fold, shape):
    model, x = convert(nn.Sequential(first, norm(4), nn.ReLU()), **TARGET), torch.randn(shape)
    model(x)
    expected = model.eval()(x)
    model[0], model[1] = fold(model[0], model[1]), nn.Identity()
    assert_close(model(x), expected)


def test_tools_that_match_exact_types_work_after_revert():
    from torch.fx.experimental.optimization import fuse

    model, x = trained(convert(small_cnn(), fuse=True, **TARGET)), images()
    expected = model(x)
    folded = fuse(revert(model))
    assert not status(folded)
    assert_close(folded(x), expected)
