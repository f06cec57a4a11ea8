"""The layers' arguments, errors and state."""

import copy
import io
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import trimnorm
from tests.kernels import oracle
from tests.kernels.harness import LAYERS, assert_close, with_tails
from trimnorm import FilteredBatchNorm1d, FilteredBatchNorm2d, FilteredBatchNorm3d

TARGETS = [{}, {"target_std": 2.0}, {"target_mean": -0.3, "target_std": 0.1}]


def trained(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    for _ in range(3):
        layer(3 * with_tails(8, 3, 4, 4) + 1)
    return layer


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        (FilteredBatchNorm1d, nn.BatchNorm1d),
        (FilteredBatchNorm2d, nn.BatchNorm2d),
        (FilteredBatchNorm3d, nn.BatchNorm3d),
    ],
)
@pytest.mark.parametrize("arguments", [(), (1e-3, None, False), (1e-3, 0.5, True, False)])
def test_stock_checkpoints_load_both_ways(ours, stock, arguments):
    ours, stock = ours(3, *arguments), stock(3, *arguments)
    assert isinstance(ours, type(stock))
    assert [name for name, _ in ours.named_buffers()] == [name for name, _ in stock.named_buffers()]
    for tensor in stock.state_dict().values():
        tensor.add_(2)
    ours.load_state_dict(stock.state_dict(), strict=True)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    stock.load_state_dict(ours.state_dict(), strict=True)


def test_without_bias():
    layer, x = trained(FilteredBatchNorm2d(3, bias=False)), with_tails(8, 3, 4, 4)
    assert "bias" not in layer.state_dict()
    assert_close(layer(x), oracle.formula(x, layer.weight).y, 1e-5)


def test_without_running_statistics_eval_filters_the_batch():
    x = with_tails(8, 3, 4, 4)
    layer = FilteredBatchNorm2d(3, track_running_stats=False, target_std=2.0).eval()
    assert_close(layer(x), oracle.formula(x, target_std=2.0).y, 1e-5)


def test_tracking_can_be_paused():
    layer = trained(FilteredBatchNorm2d(3))
    before, layer.track_running_stats = copy.deepcopy(layer.state_dict()), False
    layer(with_tails(8, 3, 4, 4))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("target", TARGETS)
def test_eval_reads_as_a_stock_layer(target):
    layer, x = trained(FilteredBatchNorm2d(3, **target)).eval(), torch.randn(2, 3, 4, 4)
    stored = layer.running_mean, layer.running_var, layer.weight, layer.bias
    assert torch.equal(layer(x), F.batch_norm(x, *stored, False, 0.0, layer.eps))


def test_fresh_and_reset_layers_start_at_mean_0_and_variance_1():
    fresh = FilteredBatchNorm2d(3, eps=0.01, target_mean=0.5, target_std=4.0)
    reset, x = trained(copy.deepcopy(fresh)), torch.randn(2, 3, 4, 4)
    reset.reset_parameters()
    for layer in fresh, reset:
        assert_close(layer.eval()(x), 4 * x / math.sqrt(1.01) + 0.5, 1e-6)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("assign", [False, True])
def test_saved_and_loaded_layer_gives_the_same_eval_outputs(target, assign):
    layer, file = trained(FilteredBatchNorm2d(3, **target)).eval(), io.BytesIO()
    torch.save(nn.Sequential(layer).state_dict(), file)
    file.seek(0)
    loaded = nn.Sequential(FilteredBatchNorm2d(3, **target, device="meta" if assign else "cpu"))
    loaded.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    x = torch.randn(8, 3, 4, 4)
    assert torch.equal(loaded.eval()(x), layer(x))
    assert torch.equal(loaded.train()(x), layer.train()(x))
    assert trimnorm.status(loaded)[0].steps == 1


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("saved", "built"), [(2, 4), (1, 4), (2, 1)])
def test_checkpoint_with_another_target_names_both(saved, built, strict):
    layer = FilteredBatchNorm2d(3, target_std=built)
    before = copy.deepcopy(layer.state_dict())
    checkpoint = trained(FilteredBatchNorm2d(3, target_std=saved)).state_dict()
    with pytest.raises(RuntimeError, match=f"target_std={saved}, but has .*target_std={built}"):
        layer.load_state_dict(checkpoint, strict=strict)
    torch.testing.assert_close(layer.state_dict(), before)


def test_checkpoint_cast_to_half_precision_still_loads():
    layer = trained(FilteredBatchNorm2d(3, target_mean=0.3, target_std=1.7))
    assert layer.load_state_dict({k: v.half() for k, v in layer.state_dict().items()}) == ([], [])


@pytest.mark.parametrize(
    "setting",
    [
        *({"threshold": value} for value in (1, 0.5, -4, math.nan, "4")),
        *({"target_std": value} for value in (0, -1, 1e-300, 1e300, math.nan, math.inf, None)),
        *({"target_mean": value} for value in (math.nan, math.inf)),
        *({"variance_floor": value} for value in (-0.1, 2, math.nan)),
        {"eps": -1},
        {"activation": "mish"},
        {"activation": nn.ReLU()},
    ],
    ids=str,
)
def test_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} must be"):
        FilteredBatchNorm2d(3, **setting)


@pytest.mark.parametrize(
    ("rank", "shape", "message"),
    [
        (2, (8, 3, 4, 4), "got 4D input"),
        (4, (8, 3, 4), "got 3D input"),
        (5, (8, 3, 4, 4), "got 4D input"),
        (4, (8, 5, 4, 4), "built for 3 channels"),
        (4, (1, 3, 1, 1), "more than 1 value"),
    ],
)
def test_bad_input_changes_no_state(rank, shape, message):
    layer = LAYERS[rank](3, momentum=None)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match=message):
        layer(torch.randn(shape))
    torch.testing.assert_close(layer.state_dict(), before)
    assert trimnorm.status(layer)[0].steps == 0


@pytest.mark.parametrize(("batch", "threshold", "count"), [(17, 4, 1), (18, 4, 0), (4, None, 0)])
def test_batch_too_small_to_filter_warns_once(batch, threshold, count):
    layer = FilteredBatchNorm1d(3, threshold=threshold)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            layer(torch.randn(batch, 3))
    assert sum("nothing is filtered" in str(warning.message) for warning in caught) == count


@pytest.mark.parametrize(("threshold", "deviation"), [(1.5, 1.347), (2, 1.137), (3, 1.014)])
def test_deviation_of_the_output_on_gaussian_input(threshold, deviation):
    y = FilteredBatchNorm1d(1, threshold=threshold)(torch.randn(100, 1, 10_000))
    assert y.std().item() == pytest.approx(deviation, abs=0.003)


def test_residual_of_a_wider_type_gives_that_type():
    x, residual = with_tails(8, 3, 4, 4).bfloat16(), torch.randn(8, 3, 4, 4)
    y = FilteredBatchNorm2d(3, activation="relu")(x, residual=residual)
    assert y.dtype == torch.float32
    assert_close(y, oracle.formula(x, residual=residual, activation="relu").y, 8e-3)


def test_layer_first_used_in_inference_mode_still_trains():
    layer, x = FilteredBatchNorm2d(3), with_tails(8, 3, 4, 4)
    with torch.inference_mode():
        want = layer(x)
    assert torch.equal(layer(x), want)
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize("channels", [2, 300])
def test_pruned_or_widened_layer_trains(on, channels):
    layer = FilteredBatchNorm1d(4, device=on.device)
    for name, tensor in nn.BatchNorm1d(channels, device=on.device).state_dict().items():
        getattr(layer, name).data = tensor
    layer.num_features, x = channels, with_tails(40, channels)
    want = oracle.formula(x)
    assert_close(on.run(x, layer=layer).y, want.y, 1e-5)
    assert trimnorm.status(layer)[0].dropped == pytest.approx(1 - want.kept.mean().item() / 40)


@pytest.mark.parametrize("affine", [True, False])
def test_layer_whose_tensors_alone_were_cut_is_a_layer_of_that_size(affine):
    cut, small = (FilteredBatchNorm2d(channels, affine=affine) for channels in (8, 5))
    for tensor in (cut.weight, cut.bias, cut.running_mean, cut.running_var):
        if tensor is not None:
            tensor.data = tensor.data[:5]
    x = with_tails(8, 5, 4, 4)
    assert torch.equal(cut(x), small(x))
    assert torch.equal(cut.eval()(x), small.eval()(x))
    if affine:
        torch.testing.assert_close(*(trimnorm.calibrate(m, [x]).state_dict() for m in (cut, small)))


def test_averaged_checkpoint_still_loads():
    layer = FilteredBatchNorm2d(3, target_std=3.0)
    state = layer.state_dict()
    for _ in range(5000):
        state["target"] = 0.9998 * state["target"] + (1 - 0.9998) * layer.target
    assert layer.load_state_dict(state) == ([], [])


def test_distributed_checkpointing_finds_the_target():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    state = get_model_state_dict(nn.Sequential(FilteredBatchNorm2d(3, target_std=2.0)))
    assert state["0.target"].tolist() == [0, 2]


@pytest.mark.parametrize("name", ["target_mean", "target_std"])
def test_folded_settings_cannot_be_assigned(name):
    with pytest.raises(AttributeError, match=name):
        setattr(FilteredBatchNorm2d(3), name, 2.0)
