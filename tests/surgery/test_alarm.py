import copy
import pickle

import pytest
import torch
from torch import nn

from tests.surgery.models import (
    TARGET,
    ZOO,
    assert_close,
    filtered,
    fused,
    images,
    small_cnn,
    snapshot,
    timm_norm_act,
    trained,
)
from trimnorm.errors import UserError
from trimnorm.layers import FilteredBatchNorm2d, SyncFilteredBatchNorm
from trimnorm.surgery import convert, revert

torch_sync = nn.SyncBatchNorm.convert_sync_batchnorm
ADVICE = r"replaced by a Sync.*trimnorm\.convert\(model, sync=True\)"


def timm_sync(model):
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model)


@pytest.mark.parametrize("replace", [torch_sync, timm_sync])
@pytest.mark.parametrize("name", ["chain", "torchvision-basic", "timm-efficientnet"])
@pytest.mark.parametrize("options", [{}, {"sync": True}, {"fuse": True, **TARGET}])
def test_forward_after_convert_sync_batchnorm_raises_and_the_advice_works(replace, name, options):
    model, x = trained(ZOO[name]()), images()
    expected = model(x)
    convert(model, **options)(x)
    names = list(filtered(model))
    with pytest.raises(UserError, match=ADVICE):
        replace(model)(x)

    assert_close(revert(copy.deepcopy(model))(x), expected)
    assert_close(convert(model, sync=True)(x), expected)
    assert [n for n, m in model.named_modules() if isinstance(m, SyncFilteredBatchNorm)] == names


def test_failed_convert_does_not_put_the_layers_back():
    model = torch_sync(convert(small_cnn()))
    before = snapshot(model)
    with pytest.raises(UserError, match="matches no norm"):
        convert(model, layers="nothing")
    assert snapshot(model) == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_watches_its_own_layers(clone):
    model = convert(small_cnn(), fuse=True)
    with pytest.raises(UserError, match=ADVICE):
        torch_sync(clone(model))(images())
    assert not revert(clone(model))._forward_pre_hooks
    assert len(model._forward_pre_hooks) == 1
    assert fused(model) == {"1": "relu", "4": "silu"}
    model(images())


def test_alarm_fires_when_only_a_child_of_the_model_is_called():
    model = torch_sync(convert(ZOO["timm-basic"]())).eval()
    with pytest.raises(UserError, match=ADVICE):
        model.forward_features(images())


def test_alarm_fires_in_a_compiled_model():
    model = convert(small_cnn()).eval()
    compiled = torch.compile(model, backend="eager")
    compiled(images())
    torch_sync(model)
    with pytest.raises(UserError, match=ADVICE):
        compiled(images())


def test_replacing_a_norm_that_has_its_own_activation_raises():
    for norm in (FilteredBatchNorm2d(4, activation="relu"), timm_norm_act()[1]):
        model = convert(nn.Sequential(nn.Conv2d(3, 4, 1), norm))
        model[1] = nn.Identity()
        with pytest.raises(UserError, match=r"'1'.*activation inside it is lost.*revert"):
            model(images())


@pytest.mark.parametrize("fuse", [False, True])
def test_timm_freezing_keeps_the_function(fuse):
    from timm.layers.norm_act import freeze_batch_norm_2d

    x = images()
    for model in map(trained, (timm_norm_act(), small_cnn())):
        expected = model(x)
        frozen = freeze_batch_norm_2d(convert(model, fuse=fuse, **TARGET))
        assert_close([frozen(x), frozen.train()(x)], [expected] * 2)


def test_removing_or_wrapping_parts_is_no_alarm():
    model = convert(ZOO["torchvision-basic"](), fuse=True)
    model.bn1 = nn.Sequential(model.bn1)
    model.layer2, model.fc = nn.Identity(), nn.Linear(64, 2)
    assert model(images()).shape == (6, 2)
