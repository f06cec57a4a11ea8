import pytest
import torch
from torch import nn

from tests.surgery.models import assert_close, net, stock_and_fused, train_output
from trimnorm import FilteredBatchNorm2d

attr = pytest.importorskip("captum.attr")


@pytest.fixture
def models():
    chain = net().extend([nn.AdaptiveAvgPool2d(1)])
    chain[5] = nn.ReLU()
    return stock_and_fused(chain.double(), threshold=None)


@pytest.fixture
def x():
    return torch.randn(2, 3, 8, 8, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("method", ["GuidedBackprop", "Deconvolution", "DeepLift", "LRP"])
def test_attributions_are_the_stock_models_and_the_model_still_trains(models, x, method):
    found = [getattr(attr, method)(model).attribute(x, target=(1, 0, 0)) for model in models]
    assert found[0].any()
    assert_close(*found, 1e-8)
    assert_close(*(train_output(model, x) for model in models), 1e-8)


def test_deep_lift_adds_up(models, x):
    method = attr.DeepLift(models[1])
    _, gap = method.attribute(x, target=(1, 0, 0), return_convergence_delta=True)
    assert gap.abs().max() < 1e-6


def test_lrp_leaves_a_layer_its_own_activation(x):
    model = nn.Sequential(FilteredBatchNorm2d(3, activation="relu")).double().eval()
    attr.LRP(model).attribute(x, target=(1, 0, 0))
    assert model(x).min() == 0
