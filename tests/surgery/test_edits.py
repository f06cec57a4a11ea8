"""Converted models that are then edited, sliced or called piece by piece."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from tests.surgery.models import (
    TARGET,
    ZOO,
    assert_close,
    fused,
    images,
    small_cnn,
    snapshot,
    train_output,
    trained,
)
from trimnorm.errors import UserError
from trimnorm.surgery import convert, revert


def stock_and_fused(model):
    return trained(model), convert(copy.deepcopy(model), fuse=True, **TARGET)


@pytest.mark.parametrize("operate", [revert, convert, lambda part: convert(part, fuse=True)])
@pytest.mark.parametrize("part", [slice(3), slice(3, None), slice(None)])
def test_surgery_on_a_slice_keeps_the_whole_models_activations(operate, part):
    (stock, model), x = stock_and_fused(small_cnn()), images()
    operate(model[part])
    assert_close(model(x), stock(x))
    assert_close(revert(model)(x), stock(x))


@pytest.mark.parametrize("name", ["torchvision-basic", "timm-basic"])
def test_backbone_made_of_a_fused_resnets_children(name):
    (stock, model), x = stock_and_fused(ZOO[name]()), images()
    expected, backbone = (nn.Sequential(*list(m.children())[:-1]) for m in (stock, model))
    assert_close(backbone(x), expected(x))
    assert_close(revert(backbone)(x), expected(x))
    assert_close(model(x), stock(x))


def test_slice_that_ends_between_a_fused_pair_is_not_reverted():
    _, model = stock_and_fused(small_cnn())
    before = snapshot(model)
    with pytest.raises(UserError, match="revert the whole model"):
        revert(model[:2])
    assert snapshot(model) == before


def test_nested_chain_keeps_its_own_output():
    inner = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    (stock, model), x = stock_and_fused(nn.Sequential(inner, nn.ReLU())), images()
    assert_close(model[0](x), stock[0](x))


def test_feature_extractors_and_checkpointing_take_a_fused_model():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.feature_extraction import create_feature_extractor

    (stock, model), x = stock_and_fused(ZOO["torchvision-basic"]()), images()
    for extract in (IntermediateLayerGetter, create_feature_extractor):
        taps = {"relu": "stem", "layer2": "deep"}
        assert_close(extract(model, taps)(x), extract(stock, taps)(x))
    chain = convert(small_cnn(), fuse=True)
    expected = train_output(chain, x)
    assert_close(checkpoint_sequential(chain, 3, x, use_reentrant=False), expected)


def test_fused_block_refuses_to_be_called_piece_by_piece():
    block, x = convert(ZOO["torchvision-basic"](), fuse=True).layer1[0], torch.randn(2, 64, 4, 4)
    with pytest.raises(UserError, match="call the whole block"):
        block.relu(block.bn2(x) + x)


@pytest.mark.parametrize("name", ["se", "drop_path"])
def test_step_added_to_a_fused_timm_block_is_not_skipped(name):
    model = convert(ZOO["timm-basic"](), fuse=True).eval()
    setattr(model.layer1[0], name, nn.Tanh())
    with pytest.raises(UserError, match="fuse=True"):
        model(images())


EDITS = {
    "delete the first": lambda m: m.pop(0),
    "delete a stage": lambda m: m.__delitem__(slice(1, 4)),
    "insert": lambda m: m.insert(0, nn.Identity()),
    "insert a stock norm": lambda m: m.insert(1, nn.BatchNorm2d(3).eval()),
    "insert an identity": lambda m: m.insert(3, nn.Identity()),
    "append": lambda m: m.append(nn.Flatten()),
    "another ReLU": lambda m: m.__setitem__(3, nn.ReLU()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_editing_a_fused_chain_is_no_alarm(edit):
    stages = [(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), act()) for act in (nn.ReLU, nn.SiLU)]
    stock, model = stock_and_fused(nn.Sequential(nn.Conv2d(3, 3, 1), *stages[0], *stages[1]))
    x = images()
    EDITS[edit](stock), EDITS[edit](model)
    assert_close(model(x), stock(x))
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), stock(x))
    assert_close(revert(model)(x), stock(x))
    assert repr(model) == repr(stock)


@pytest.mark.parametrize("prepare", [lambda head: head, convert])
def test_new_head_with_norms_of_its_own_is_no_alarm_and_frees_the_old(prepare):
    def head():
        return nn.Sequential(nn.Conv2d(6, 2, 1), nn.BatchNorm2d(2), nn.ReLU())

    model = convert(nn.Sequential(small_cnn(), head()), fuse=True)
    old = weakref.ref(model[1][1])
    model[1] = prepare(head())
    assert model(images()).shape == (6, 2, 12, 12)
    gc.collect()
    assert old() is None


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.__setitem__(2, nn.GELU()),
        lambda m: m.__setitem__(2, nn.Identity()),
        lambda m: m.__setitem__(5, nn.SiLU()),
        lambda m: m.pop(5),
        lambda m: m.pop(1),
        lambda m: m.insert(2, nn.AvgPool2d(2)),
    ],
)
def test_parting_a_fused_pair_raises_until_the_model_is_reverted(edit):
    (stock, model), x = stock_and_fused(small_cnn()), images()
    edit(stock), edit(model)
    with pytest.raises(UserError, match=r"trimnorm\.revert"):
        model(x)
    assert_close(revert(model)(x), stock(x))


def test_fused_resnet_whose_relus_were_replaced_still_reverts():
    (stock, model), x = stock_and_fused(ZOO["torchvision-basic"]()), images()
    for module in list(model.modules()):
        if hasattr(module, "relu"):
            module.relu = nn.ReLU()
    assert_close(model(x), stock(x))
    assert not fused(convert(model))
    assert_close(revert(model)(x), stock(x))


def test_sync_after_renumbering_still_raises():
    model = convert(small_cnn(), fuse=True)
    model.insert(0, nn.Tanh())
    with pytest.raises(UserError, match="sync=True"):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)(images())
