import pytest
import torch
from torch import nn

from tests.study.studies import plan, train
from trimnorm.errors import UserError
from trimnorm.study.arms.norms import apply_norm
from trimnorm.study.schema import NormConfig
from trimnorm.surgery import calibrate

FLOAT4 = "train.activation_format=float4_e2m1fn", "train.round_before_affine=true"
COMPENSATED = "arms.control.compensate=true"


def losses(folder, norm, std, *more):
    arm = f"arms.control.norm={norm}", f"arms.control.target_std={std}"
    record = train(folder, "train.weight_decay=0.01", "train.lr=0.01", *arm, *more)
    assert record.status == "finished", record.error
    return [line["loss"] for line in record.history if line["kind"] == "train"]


@pytest.mark.parametrize("std", [0.125, 4])
@pytest.mark.parametrize(
    "setting",
    ["train.optimizer=sgd", "train.optimizer=adamw", "arms.control.target_mean=0.5"],
)
def test_at_powers_of_two_the_controls_repeat_their_models_bit_for_bit(tmp_path, std, setting):
    scaled, plain = (losses(tmp_path, "scaled", value, setting) for value in (std, 1))
    assert len(scaled) == 8
    assert scaled != pytest.approx(plain, rel=1e-3)
    assert losses(tmp_path, "twin", std, setting) == scaled
    assert losses(tmp_path, "scaled", std, setting, COMPENSATED) == plain


def test_between_powers_of_two_they_agree_to_rounding(tmp_path):
    wide = "train.precision=float64"
    scaled, plain = (losses(tmp_path, "scaled", value, wide) for value in (3, 1))
    assert losses(tmp_path, "twin", 3, wide) == pytest.approx(scaled, rel=1e-11)
    assert losses(tmp_path, "scaled", 3, wide, COMPENSATED) == pytest.approx(plain, rel=1e-11)


@pytest.mark.parametrize("std", [0.25, 4])
def test_float4_before_the_affine_step_parts_the_controls_from_their_models(tmp_path, std):
    scaled, plain = (losses(tmp_path, "scaled", value, *FLOAT4) for value in (std, 1))
    assert losses(tmp_path, "twin", std, *FLOAT4) != pytest.approx(scaled, rel=1e-4)
    assert losses(tmp_path, "scaled", std, COMPENSATED, *FLOAT4) != pytest.approx(plain, rel=1e-4)


def test_rounding_after_the_affine_step_does_not(tmp_path):
    after = FLOAT4[0]
    assert losses(tmp_path, "twin", 4, after) == losses(tmp_path, "scaled", 4, after)


@pytest.mark.parametrize(
    "config",
    [
        NormConfig("twin", target_mean=0.5, target_std=4.0),
        NormConfig("scaled", target_mean=0.5, target_std=4.0, compensate=True),
    ],
)
def test_a_pretrained_model_keeps_its_function(config):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(64, 3)
    model(3 * x + 1)
    expected = model.eval()(x)
    apply_norm(model, config, calibrate=lambda model: calibrate(model, [x]))
    torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "arm", [["arms.control.norm=twin"], ["arms.control.norm=scaled", COMPENSATED]]
)
def test_clipping_is_refused(tmp_path, arm):
    with pytest.raises(UserError, match=r"arms\.control cannot use clip_norm"):
        plan(tmp_path, "train.clip_norm=1", *arm)


def test_only_a_scaled_arm_is_compensated(tmp_path):
    with pytest.raises(UserError, match='compensate would be ignored by norm = "twin"'):
        plan(tmp_path, "arms.control.norm=twin", COMPENSATED)


def test_a_norm_without_gamma_has_no_twin():
    model = nn.Sequential(nn.BatchNorm1d(4, affine=False))
    with pytest.raises(UserError, match="'0' has none"):
        apply_norm(model, NormConfig("twin", target_std=2.0))
