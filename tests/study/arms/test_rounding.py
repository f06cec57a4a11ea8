import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.study.studies import plan, train
from trimnorm.datasets import DataConfig
from trimnorm.errors import UserError
from trimnorm.models import ModelConfig
from trimnorm.study.arms.norms import NORMS
from trimnorm.study.arms.variant import make_variant
from trimnorm.study.schema import NormConfig, TrainConfig, TrialConfig
from trimnorm.study.store.checkpoint import load_checkpoint
from trimnorm.study.training.trained import load_trained

FLOAT4 = "float4_e2m1fn"


def variant(norm, layer=None, arm=(), **train):
    model = nn.Sequential(layer or nn.BatchNorm2d(4))
    with torch.no_grad():
        model[0].weight.fill_(0.3)
        model[0].bias.fill_(0.0 if arm else 0.1)
    keys = TrainConfig(**train), NormConfig(norm, **dict(arm))
    make_variant(model, TrialConfig(DataConfig(), ModelConfig(), *keys))
    return model


def images():
    return torch.randn(8, 4, 5, 5, generator=torch.Generator().manual_seed(0)) * 3 + 1


def as_format(x, name=FLOAT4):
    return torch.from_numpy(x.detach().numpy().astype(getattr(ml_dtypes, name)).astype(np.float32))


@pytest.mark.parametrize("norm", NORMS)
def test_what_leaves_any_norm_is_rounded(norm):
    outputs = []
    for model in variant(norm), variant(norm, activation_format=FLOAT4):
        torch.manual_seed(0)
        outputs.append(model(images()))
    assert torch.equal(outputs[1], as_format(outputs[0]))
    assert len(outputs[1].unique()) > 2


def test_rounding_before_the_affine_step_sees_the_target_mean_and_deviation():
    arm = {"target_mean": 0.5, "target_std": 2.0}
    model = variant("scaled", arm=arm, activation_format=FLOAT4, round_before_affine=True)
    unit = F.batch_norm(images(), None, None, training=True)
    torch.testing.assert_close(model(images()), 0.3 * as_format(2 * unit + 0.5))


@pytest.mark.parametrize("norm", NORMS)
def test_gamma_and_beta_still_learn_after_the_rounding(norm):
    plain = variant(norm)
    model = variant(norm, activation_format="float32", round_before_affine=True)
    for each in plain, model:
        torch.manual_seed(0)
        each(images()).square().mean().backward()
    for before, after in zip(plain.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(after.grad, before.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("before", [False, True])
def test_rounding_precedes_the_activation_inside_a_timm_norm(before):
    layer = pytest.importorskip("timm.layers").BatchNormAct2d(4, act_layer=nn.Sigmoid)
    model = variant("stock", layer, activation_format=FLOAT4, round_before_affine=before)
    unit = F.batch_norm(images(), None, None, training=True)
    expected = 0.3 * as_format(unit) + 0.1 if before else as_format(0.3 * unit + 0.1)
    torch.testing.assert_close(model(images()), expected.sigmoid())


def test_overflow_saturates():
    assert variant("none", activation_format="float8_e4m3fn")(1e4 * images()).max() == 448


@pytest.mark.parametrize("rounded", [False, True])
def test_gradients_are_rounded_only_if_asked(rounded):
    model = variant("none", activation_format=FLOAT4, round_gradients=rounded)
    x, gradient = images().requires_grad_(), images().flip(0)
    model(x).relu_().backward(gradient)
    passed = gradient * (model(x) > 0)
    assert torch.equal(x.grad, as_format(passed) if rounded else passed)


@pytest.mark.parametrize("norm", ["stock", "filtered", "none"])
def test_float64_is_float64_throughout_and_loads_again(tmp_path, norm):
    record = train(tmp_path, "train.precision=float64", f"arms.control.norm={norm}")
    narrow = train(tmp_path, f"arms.control.norm={norm}")
    assert record.metrics["train_loss"] == pytest.approx(narrow.metrics["train_loss"], rel=1e-3)
    folder = tmp_path / "out" / record.folder
    dtypes = {tensor.dtype for tensor in load_checkpoint(folder)["model"].values()}
    assert dtypes - {torch.int64} == {torch.float64}
    model, _ = load_trained(folder)
    assert model(torch.zeros(2, 1, 28, 28)).dtype == torch.float64


def test_a_trial_that_rounds_loads_again_with_its_rounding(tmp_path):
    record = train(tmp_path, f"train.activation_format={FLOAT4}", "train.round_before_affine=true")
    norm = load_trained(tmp_path / "out" / record.folder)[0].norm1
    assert len(norm(images())[:, 0].unique()) <= 15


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("arms.control.activation_format=float8_e4m3f", "unknown format.*did you mean"),
        ("train.activation_format=float8_e5m3fnu", "has no sign"),
        ("train.round_gradients=true", "round_gradients would be ignored"),
        ("arms.control.round_before_affine=true", "round_before_affine would be ignored"),
    ],
)
def test_a_mistake_is_refused_before_training(tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        plan(tmp_path, setting)


def test_scaled_gradients_are_not_rounded(tmp_path):
    rounding = f"train.activation_format={FLOAT4}", "train.round_gradients=true"
    with pytest.raises(UserError, match="loss scale would saturate"):
        plan(tmp_path, *rounding, "train.precision=float16")


def test_a_list_of_formats_may_hold_an_unrounded_one(tmp_path):
    settings = f"train.activation_format=[none, {FLOAT4}]", "train.round_before_affine=true"
    assert len(plan(tmp_path, *settings).trials) == 2


def test_an_integer_format_has_a_step_of_one_so_the_target_deviation_is_its_scale():
    arm = {"target_std": 32.0}
    model = variant("scaled", arm=arm, activation_format="int8", round_before_affine=True)
    unit = F.batch_norm(images(), None, None, training=True)
    torch.testing.assert_close(model(images()), 0.3 * (32 * unit).round().clamp(-127, 127))
    with pytest.raises(UserError, match="remove round_gradients"):
        variant("scaled", arm=arm, activation_format="int8", round_gradients=True)
