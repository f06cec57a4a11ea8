"""A tool that freezes, synchronises or replaces our norms keeps the model's function, or fails."""

import copy
import inspect
import pickle

import pytest
import timm.layers
import timm.utils
import torch
from torch import nn

from tests.surgery.models import (
    TARGET,
    ZOO,
    assert_close,
    fused,
    images,
    small_cnn,
    snapshot,
    timm_norm_act,
    train_output,
    trained,
)
from trimnorm import FilteredBatchNorm2d, SyncFilteredBatchNorm, convert, revert, status
from trimnorm.errors import UserError

NOT_FILTERING = r"'1' has been replaced by a BatchNorm2d, which does not filter"


def lightning_sync(model):
    from lightning.pytorch.plugins import TorchSyncBatchNorm

    return TorchSyncBatchNorm().apply(model)


SYNCHRONISERS = [
    nn.SyncBatchNorm.convert_sync_batchnorm,
    timm.layers.convert_sync_batchnorm,
    lightning_sync,
]
MODELS = {
    "converted": lambda: convert(small_cnn(), fuse=True, **TARGET),
    "synchronised": lambda: convert(small_cnn(), sync=True),
    "timm": lambda: convert(ZOO["timm-efficientnet"]()),
    "sliced": lambda: convert(small_cnn())[:5],
    "by hand": lambda: nn.Sequential(FilteredBatchNorm2d(3)),
    "bare": lambda: FilteredBatchNorm2d(3),
}


@pytest.mark.parametrize("tool", SYNCHRONISERS)
@pytest.mark.parametrize("name", MODELS)
def test_convert_sync_batchnorm_is_refused_before_a_layer_is_lost(tool, name):
    model = trained(MODELS[name]())
    before = snapshot(model)
    with pytest.raises(UserError, match=r"trimnorm\.convert\(model, sync=True\)"):
        tool(model)
    assert snapshot(model) == before


@pytest.mark.parametrize("cls", [FilteredBatchNorm2d, SyncFilteredBatchNorm])
@pytest.mark.parametrize(
    "tool", [*SYNCHRONISERS, timm.layers.freeze_batch_norm_2d, timm.layers.convert_splitbn_model]
)
def test_tool_cannot_drop_a_layers_own_activation_and_the_advice_works(tool, cls):
    model, x = trained(nn.Sequential(cls(3, activation="relu"))), images()
    expected = model(x)
    with pytest.raises(UserError, match=r'activation="relu".*trimnorm\.revert'):
        tool(model)
    assert torch.equal(model(x), expected)
    assert_close(tool(revert(model)).eval()(x), expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", ["converted", "by hand"])
def test_torchscript_and_eager_quantization_ask_for_a_revert(name):
    model, x = trained(MODELS[name]()), images()
    expected = model(x)
    for tool in torch.jit.script, torch.ao.quantization.propagate_qconfig_:
        with pytest.raises(UserError, match=r"trimnorm\.revert"):
            tool(copy.deepcopy(model))
    assert_close(torch.jit.script(revert(model))(x), expected)


def test_layer_with_an_activation_can_be_printed_reset_and_explored():
    layer = FilteredBatchNorm2d(3, activation="relu")
    layer.reset_parameters()
    assert "affine=True" in repr(layer)
    assert dict(inspect.getmembers(layer))["num_features"] == 3
    assert FilteredBatchNorm2d(3, affine=False).affine is False


@pytest.mark.parametrize("options", [{}, {"fuse": True, **TARGET}, {"sync": True, "fuse": True}])
@pytest.mark.parametrize("name", ["chain", "timm-basic", "timm-efficientnet"])
def test_timm_freezes_every_norm_and_keeps_the_function(name, options):
    model, x = trained(ZOO[name]()), images()
    expected = model(x)
    timm.utils.freeze(convert(model, **options))
    assert {layer.note for layer in status(model)} == {"frozen"}
    assert_close([model(x), model.train()(x)], [expected] * 2)


def test_timm_freezes_a_synchronised_layer_that_was_built_by_hand():
    model, x = trained(nn.Sequential(SyncFilteredBatchNorm(3))), images()
    expected = model(x)
    timm.utils.freeze(model)
    assert_close(model.train()(x), expected)


@pytest.mark.parametrize(
    ("stock", "shape"), [(nn.BatchNorm1d, (8, 3)), (nn.BatchNorm3d, (2, 3, 2, 4, 4))]
)
def test_synchronised_layer_of_another_rank_is_not_frozen_as_2d(stock, shape):
    model, x = trained(nn.Sequential(stock(3))), torch.randn(shape)
    expected = model(x)
    timm.utils.freeze(convert(model, sync=True))
    assert isinstance(model[0], stock)
    assert isinstance(model[0], SyncFilteredBatchNorm)
    assert torch.equal(model(x), expected)
    assert type(revert(model)[0]) is stock


@pytest.mark.parametrize("remedy", [convert, revert])
def test_forward_raises_once_a_tool_has_put_stock_norms_back(remedy):
    model, x = trained(convert(small_cnn(), fuse=True)), images()
    expected = model(x)
    timm.utils.freeze(model)
    timm.utils.unfreeze(model)
    with pytest.raises(UserError, match=NOT_FILTERING):
        model(x)
    assert_close(remedy(model).eval()(x), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_checks_its_own_layers(clone):
    model = convert(small_cnn(), fuse=True)
    twin = clone(model)
    twin[1] = nn.BatchNorm2d(4)
    with pytest.raises(UserError, match=NOT_FILTERING):
        twin(images())
    assert not revert(clone(model))._forward_pre_hooks
    assert len(model._forward_pre_hooks) == 1
    assert fused(model) == {"1": "relu", "4": "silu"}


def test_check_runs_when_only_a_child_of_the_model_is_called():
    model = timm.layers.convert_splitbn_model(convert(ZOO["timm-basic"]())).eval()
    with pytest.raises(UserError, match="replaced by a SplitBatchNorm2d"):
        model.forward_features(images())


def test_check_runs_in_a_compiled_model():
    model = convert(small_cnn()).eval()
    compiled = torch.compile(model, backend="eager")
    compiled(images())
    model[1] = nn.BatchNorm2d(4)
    with pytest.raises(UserError, match=NOT_FILTERING):
        compiled(images())


def test_folding_away_a_norm_that_holds_its_activation_raises():
    for norm in (FilteredBatchNorm2d(4, activation="relu"), timm_norm_act()[1]):
        model = convert(nn.Sequential(nn.Conv2d(3, 4, 1), norm))
        model[1] = nn.Identity()
        with pytest.raises(UserError, match=r"'1'.*activation inside it is lost.*revert"):
            model(images())


def test_removing_or_wrapping_parts_is_no_error():
    model, x = convert(ZOO["torchvision-basic"](), fuse=True), images()
    model.layer2, model.fc = nn.Identity(), nn.Linear(64, 2)
    expected = train_output(model, x)
    model.bn1 = nn.Sequential(model.bn1)
    assert_close(model(x), expected)
