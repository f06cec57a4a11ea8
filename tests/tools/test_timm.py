import functools

import pytest
import timm
import torch

from tests.surgery.models import images, snapshot
from trimnorm import FilteredBatchNorm2d, convert, revert


@pytest.mark.parametrize("name", ["test_efficientnet", "test_resnet"])
@pytest.mark.parametrize("settings", [{}, {"threshold": 2, "target_std": 2.0}], ids=str)
def test_norm_layer_builds_the_converted_model(name, settings):
    layer = functools.partial(FilteredBatchNorm2d, **settings) if settings else FilteredBatchNorm2d
    torch.manual_seed(0)
    built = timm.create_model(name, norm_layer=layer)
    torch.manual_seed(0)
    converted, x = convert(timm.create_model(name), **settings), images(2, 64)
    assert repr(built) == repr(converted)
    assert torch.equal(built(x), converted(x))
    assert snapshot(revert(built)) == snapshot(revert(converted))
