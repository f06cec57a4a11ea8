import pytest
from torch import nn
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

from trimnorm import FilteredBatchNorm1d, FilteredGroupNorm, SyncFilteredBatchNorm
from trimnorm.layers.norm_types import norm_type


def named(name, *children):
    module = type(name, (nn.Module,), {})()
    for index, child in enumerate(children):
        module.add_module(str(index), child)
    return module


@pytest.mark.parametrize(
    ("expected", "modules"),
    [
        ("batch", [nn.LazyBatchNorm2d(), FilteredBatchNorm1d(2), SyncFilteredBatchNorm(2)]),
        ("group", [nn.GroupNorm(1, 2), FilteredGroupNorm(1, 2)]),
        ("frozen", [FrozenBatchNorm2d(2), named("DetrFrozenBatchNorm2d")]),
        ("other", [nn.LayerNorm(2), nn.InstanceNorm1d(2), named("LlamaRMSNorm")]),
        (None, [nn.Linear(2, 2), named("Normalize"), named("_WeightNorm")]),
        (None, [Conv2dNormActivation(2, 2), named("PreNorm", nn.LayerNorm(2))]),
    ],
)
def test_each_module_gets_its_type(expected, modules):
    assert [norm_type(module) for module in modules] == [expected] * len(modules)
