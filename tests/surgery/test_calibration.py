import copy

import pytest
import torch
from torch import nn

from tests.surgery.models import (
    TARGET,
    ZOO,
    assert_close,
    images,
    small_cnn,
    snapshot,
    train_output,
    trained,
)
from trimnorm.errors import UserError
from trimnorm.surgery import calibrate, convert, status


def kept_moments(values, threshold=4.0):
    values = values.double().flatten()
    reach = threshold * (values.var(correction=0) + 1e-5).sqrt()
    kept = values[(values - values.mean()).abs() <= reach]
    return torch.stack([kept.mean(), kept.var(correction=0)])


def test_result_is_the_formula_averaged_over_the_batches():
    layer, batches = convert(trained(nn.BatchNorm2d(3))), [images(), 3 * images(2) + 1]
    old = copy.deepcopy(layer).double()
    assert calibrate(layer, batches) is layer

    per_batch = [torch.stack([kept_moments(x[:, c]) for c in range(3)]) for x in batches]
    mean, var = torch.stack(per_batch).mean(0).T
    q = (old.running_var + 1e-5).sqrt()
    expected = {
        "weight": old.weight * (var + 1e-5).sqrt() / q,
        "bias": old.bias + old.weight * (mean - old.running_mean) / q,
        "running_mean": mean,
        "running_var": var,
        "num_batches_tracked": old.num_batches_tracked,
    }
    assert_close(layer.double().state_dict(), expected, 1e-5)


@pytest.mark.parametrize("name", ["chain", "torchvision-basic", "timm-efficientnet"])
@pytest.mark.parametrize("options", [{}, {"fuse": True, "variance_floor": 0.9, **TARGET}])
def test_eval_outputs_stay_and_train_mode_now_agrees(name, options):
    model, x, other = trained(ZOO[name]()).double(), images(size=64).double(), images().double()
    expected, expected_other = model(x), model(other)
    convert(model, **options)
    assert not torch.allclose(train_output(model, x), expected, atol=1e-3)
    calibrate(model, [x])
    assert_close(model(other), expected_other, 1e-9)
    assert_close(train_output(model, x), expected, 1e-7)


def test_three_times_is_as_once():
    model, batches = convert(trained(small_cnn()), threshold=2, **TARGET), [images(), images()]
    once = copy.deepcopy(calibrate(model, batches))
    calibrate(calibrate(model, batches), batches)
    assert_close(model.state_dict(), once.state_dict(), 1e-5)
    assert_close(train_output(model, batches[0]), train_output(once, batches[0]))


def test_modes_hooks_and_counts_are_as_before():
    model = convert(trained(small_cnn())).train()
    model[4].eval()
    before, weight = snapshot(model)[0], model[1].weight
    calibrate(model, [images()])
    assert snapshot(model)[0] == before
    assert model[1].weight is weight
    assert not model[1]._forward_hooks
    assert [layer.steps for layer in status(model)] == [0, 0]


def test_every_form_of_batches_gives_the_same():
    start, x = convert(trained(small_cnn())), images()
    expected = calibrate(copy.deepcopy(start), x.split(3)).state_dict()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.arange(6)), 3)
    forms = [
        (loader, None),
        (((part, None) for part in x.split(3)), None),
        ([x[:3], x[:0], x[3:], x[:3] * torch.nan], None),
        ([{"image": part} for part in x.split(3)], lambda model, batch: model(batch["image"])),
    ]
    for batches, forward in forms:
        model = calibrate(copy.deepcopy(start), batches, forward=forward)
        assert_close(model.state_dict(), expected, 1e-6)


def test_channel_that_is_never_finite_or_constant_keeps_its_function():
    layer, x, other = convert(trained(nn.BatchNorm2d(3))), images(), images()
    expected = layer(other)
    x[0, 0, 0, 0], x[:, 1] = torch.inf, 0.25
    assert_close(calibrate(layer, [x])(other), expected)


def test_layer_that_eval_mode_never_calls_is_named():
    model = convert(trained(nn.ModuleDict({"main": nn.BatchNorm2d(3), "aux": nn.BatchNorm2d(3)})))
    with pytest.warns(UserWarning, match="not calibrated.*'aux'"):
        calibrate(model, [images()], forward=lambda model, x: model["main"](input=x))


def test_compiled_model_that_has_run_is_calibrated():
    model, x = convert(trained(small_cnn())), images()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.no_grad():
        expected = compiled(x)
    calibrate(compiled, [x])
    assert_close(train_output(model, x), expected)


@pytest.mark.parametrize(
    ("second_norm", "batches", "message"),
    [
        ({"affine": False}, [images()], "'4'.*γ and β"),
        ({"track_running_stats": False}, [images()], "'4'.*no running statistics"),
        ({}, [], "empty"),
        ({}, images(), r"pass \[x\]"),
        ({}, 3, "iterable"),
        ({}, [images(), {"image": images()}], "forward="),
        ({}, [images()[:0]], "no finite input"),
    ],
)
def test_an_error_leaves_the_whole_model_as_it_was(second_norm, batches, message):
    model = convert(small_cnn(**second_norm))
    before = snapshot(model)
    with pytest.raises(UserError, match=message):
        calibrate(model, batches)
    assert snapshot(model) == before
    assert not model[1]._forward_hooks


def test_unconverted_model_is_told_to_convert():
    with pytest.raises(UserError, match=r"trimnorm\.convert"):
        calibrate(small_cnn(), [images()])
