"""Opacus must not pass a model as private while its samples share statistics."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.surgery.models import assert_close, images, net, timm_norm_act
from trimnorm import FilteredBatchNorm1d, FilteredBatchNorm2d, SampleGuard, add_guard, convert

ModuleValidator = pytest.importorskip("opacus.validators").ModuleValidator


class Subclass(FilteredBatchNorm2d):
    pass


MODELS = {
    "converted": lambda: convert(net()),
    "fused": lambda: convert(net(), fuse=True),
    "synchronised": lambda: convert(net(), sync=True),
    "timm": lambda: convert(timm_norm_act(), fuse=True),
    "own activation": lambda: nn.Sequential(FilteredBatchNorm2d(3, activation="relu")),
    "one dimension": lambda: nn.Sequential(nn.Flatten(2), FilteredBatchNorm1d(3)),
    "subclass": lambda: nn.Sequential(Subclass(3)),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_is_invalid_and_after_the_fix_no_sample_affects_another(name):
    model, x = MODELS[name]().train(), images()
    assert not ModuleValidator.is_valid(model)
    fixed = ModuleValidator.fix(model)
    assert ModuleValidator.is_valid(fixed)
    assert_close(fixed(x)[1:], fixed(x[1:]))
    if name in ("timm", "own activation"):
        assert fixed(x).min() == 0


@pytest.mark.filterwarnings("ignore:Secure RNG")
@pytest.mark.parametrize("attached", [False, True])
def test_sample_guard_is_refused_until_it_is_taken_out(attached):
    from opacus import PrivacyEngine

    model, x = (
        nn.Sequential(nn.Identity() if attached else SampleGuard(), nn.Linear(3, 2)),
        torch.randn(200, 3),
    )
    if attached:
        add_guard(model, [x])
    optimizer, loader = torch.optim.SGD(model.parameters()), torch.utils.data.DataLoader(x, 8)
    with pytest.raises(ValueError, match=r"SampleGuard '0.*nn\.Identity"):
        PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            data_loader=loader,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
    model.set_submodule("0.sample_guard" if attached else "0", nn.Identity())
    assert ModuleValidator.is_valid(model)
    assert torch.equal(model(x), model[1](x))


def test_fixed_model_is_the_fixed_stock_model():
    stock, x = net().train(), images()
    expected = ModuleValidator.fix(stock)(x)
    assert_close(ModuleValidator.fix(convert(stock, fuse=True))(x), expected)


def test_group_norms_are_valid_and_get_each_samples_gradient():
    from opacus import GradSampleModule

    model, x = convert(net(), groups=2, fuse=True).train(), images()
    assert ModuleValidator.is_valid(model)
    expected = [
        torch.autograd.grad(model(each).sin().sum(), model[1].weight)[0] for each in x.split(1)
    ]
    GradSampleModule(model, loss_reduction="sum")(x).sin().sum().backward()
    assert_close(model[1].weight.grad_sample, torch.stack(expected), 1e-3)


@pytest.mark.slow
def test_opacus_may_be_imported_before_trimnorm_too():
    check = "opacus.validators.ModuleValidator.is_valid(trimnorm.FilteredBatchNorm2d(3))"
    program = f"import opacus, trimnorm; assert not {check}"
    subprocess.run([sys.executable, "-c", program], check=True)
