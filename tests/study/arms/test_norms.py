import copy

import pytest
import torch
from torch import nn

from trimnorm.errors import UserError
from trimnorm.study.arms.norms import NORMS, apply_norm
from trimnorm.study.arms.replacements import Noise
from trimnorm.study.schema import NormConfig
from trimnorm.surgery import calibrate

pytestmark = pytest.mark.filterwarnings("error")


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(6 * 36, 40),
        nn.BatchNorm1d(40),
    )


def batch():
    return torch.randn(32, 2, 8, 8, generator=torch.Generator().manual_seed(1))


def trained_network():
    model = network()
    for parameter in model[1].parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    model(3 * batch() + 1)
    return model.eval()


@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_leaves_the_other_weights_and_the_generator_alone(norm):
    model = network()
    before, generator = copy.deepcopy(model), torch.get_rng_state()
    apply_norm(model, NormConfig(norm))
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(model[0].weight, before[0].weight)
    assert torch.equal(model[4].weight, before[4].weight)


def test_none_leaves_its_input_as_it_is():
    model = network()
    apply_norm(model, NormConfig("none"))
    x = 5 + torch.randn(4, 6, 3, 3)
    assert torch.equal(model[1](x), x)


def test_scaled_reaches_its_target_and_does_not_filter():
    model = network()
    apply_norm(model, NormConfig("scaled", target_mean=1.0, target_std=3.0))
    x = torch.randn(8, 6, 5, 5)
    x[0, 0, 0, 0] = 100
    expected = 3 * nn.functional.batch_norm(x, None, None, training=True) + 1
    torch.testing.assert_close(model[1](x), expected, rtol=1e-4, atol=1e-4)


def test_group_takes_the_most_groups_that_fit():
    model = network()
    apply_norm(model, NormConfig("group", groups=16))
    assert (model[1].num_groups, model[5].num_groups) == (3, 10)


def test_filtered_group_differs_from_group_only_where_there_is_an_outlier():
    plain, filtered = network(), network()
    apply_norm(plain, NormConfig("group"))
    apply_norm(filtered, NormConfig("filtered-group", threshold=3.0, variance_floor=0))
    x = torch.rand(2, 6, 6, 6)
    x[0, 0, 0, 0] = 100
    torch.testing.assert_close(filtered[1](x)[1], plain[1](x)[1], rtol=1e-4, atol=1e-4)
    assert filtered[1](x)[0, 1].std() > 10 * plain[1](x)[0, 1].std()


def test_noise_has_the_published_distribution_and_redraws_it():
    torch.manual_seed(0)
    noise = Noise()
    shift = noise(torch.zeros(400, 200))
    assert -0.52 < shift.mean(0).min() < -0.4
    assert 0.4 < shift.mean(0).max() < 0.52
    assert shift.std(0).mean() == pytest.approx(0.2 / 12**0.5, rel=0.02)
    assert (noise(torch.zeros(400, 200)).mean(0) - shift.mean(0)).abs().mean() > 0.2
    scale = noise(torch.full((400, 200), 1e4)) / 1e4
    assert 0.97 < scale.mean(0).min() < 1.02
    assert 1.23 < scale.mean(0).max() < 1.28
    assert scale.std(0).mean() == pytest.approx(0.1, rel=0.02)


def test_noisy_is_noisy_in_training_only():
    stock, noisy = network(), network()
    apply_norm(noisy, NormConfig("noisy"))
    assert torch.equal(noisy.eval()(batch()), noisy(batch()))
    assert not torch.allclose(noisy.train()(batch()), stock.train()(batch()), atol=0.1)


def test_noise_is_evaluated_at_its_training_mean():
    torch.manual_seed(0)
    x = torch.full((1, 100_000), 3.0)
    assert Noise().eval()(x).mean().item() == pytest.approx(Noise()(x).mean().item(), rel=0.005)


@pytest.mark.parametrize("norm", ["none", "group", "filtered-group", "noisy"])
def test_the_activation_inside_a_timm_norm_stays(norm):
    model = nn.Sequential(pytest.importorskip("timm.layers").BatchNormAct2d(4))
    apply_norm(model, NormConfig(norm))
    assert model(torch.randn(8, 4, 5, 5)).min() == 0


@pytest.mark.parametrize(
    "config",
    [
        NormConfig("stock"),
        NormConfig("none"),
        NormConfig("filtered", threshold=2.0),
        NormConfig("scaled", target_mean=0.5, target_std=4.0),
    ],
    ids=lambda config: config.norm,
)
def test_a_pretrained_model_starts_with_its_function_in_both_modes(config):
    model = trained_network()
    expected = model(batch())
    apply_norm(model, config, calibrate=lambda model: calibrate(model, [batch()]))
    torch.testing.assert_close(model.eval()(batch()), expected, rtol=1e-3, atol=1e-3)
    # Calibration uses the unbiased variance of 32 samples, and training the biased one.
    assert (model.train()(batch()) - expected).abs().mean() < 0.05 * expected.abs().mean()


def test_a_model_without_batch_norms_is_refused_rather_than_left_unchanged():
    with pytest.raises(UserError, match="this one has none"):
        apply_norm(nn.Sequential(nn.Linear(2, 2)), NormConfig("none"))
