"""Converted models that are then edited, sliced or called piece by piece."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.checkpoint import checkpoint_sequential

from tests.surgery.models import (
    TARGET,
    ZOO,
    assert_close,
    fused,
    images,
    net,
    small_cnn,
    stock_and_fused,
    train_output,
)
from trimnorm.surgery import convert, revert


def assert_same_in_both_modes(model, stock, x):
    """For a model converted with `threshold=None`, whose training is the stock model's too."""
    assert_close(model(x), stock(x))
    assert_close(train_output(model, x), train_output(stock, x))


@pytest.mark.parametrize("operate", [revert, convert, lambda part: convert(part, fuse=True)])
@pytest.mark.parametrize("part", [slice(3), slice(3, None), slice(None)])
def test_surgery_on_a_slice_keeps_the_whole_models_activations(operate, part):
    (stock, model), x = stock_and_fused(small_cnn(), **TARGET), images()
    operate(model[part])
    assert_close(model(x), stock(x))
    assert_close(revert(model)(x), stock(x))


@pytest.mark.parametrize("name", ["torchvision-basic", "timm-basic"])
def test_backbone_made_of_a_fused_resnets_children(name):
    (stock, model), x = stock_and_fused(ZOO[name](), **TARGET), images()
    expected, backbone = (nn.Sequential(*list(m.children())[:-1]) for m in (stock, model))
    assert_close(backbone(x), expected(x))
    assert_close(revert(backbone)(x), expected(x))
    assert_close(model(x), stock(x))


@pytest.mark.parametrize("part", [slice(2), slice(5), slice(2, None)])
def test_slice_through_a_pair_has_the_stock_outputs_and_reverts(part):
    stock, model = stock_and_fused(small_cnn(), threshold=None)
    x = stock[: part.start or 0](images())
    assert_same_in_both_modes(model[part], stock[part], x)
    assert_same_in_both_modes(revert(model[part]), stock[part], x)


def test_frozen_copy_of_a_slice_keeps_its_activations():
    from timm.layers import freeze_batch_norm_2d

    (stock, model), x = stock_and_fused(net()), images()
    assert_close(freeze_batch_norm_2d(copy.deepcopy(model[:6]))(x), stock[:6](x))


def test_folding_the_norms_into_their_convolutions_keeps_the_activations():
    (stock, model), x = stock_and_fused(net(), **TARGET), images()
    for i in (0, 3):
        model[i], model[i + 1] = fuse_conv_bn_eval(model[i], model[i + 1]), nn.Identity()
    assert_close([model(x), model.train()(x)], [stock(x)] * 2)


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


def test_feature_extractor_gets_the_values_between_the_halves_of_a_pair():
    from torchvision.models.feature_extraction import create_feature_extractor

    stock, model = stock_and_fused(ZOO["torchvision-basic"](), threshold=None)
    for module in (*stock.modules(), *model.modules()):
        if isinstance(module, nn.ReLU):
            module.inplace = False
    taps = ["bn1", "layer1.0.bn2", "layer2.0.relu", "layer2.0.add"]
    extractors = [create_feature_extractor(each, taps).eval() for each in (model, stock)]
    assert_same_in_both_modes(*extractors, images())


def test_fused_block_can_be_called_piece_by_piece():
    stock, model = stock_and_fused(ZOO["torchvision-basic"](), threshold=None)
    x, blocks = torch.randn(2, 64, 4, 4), (each.train().layer1[0] for each in (model, stock))
    assert_close(*(block.relu(block.bn2(x) + x) for block in blocks))


@pytest.mark.parametrize("name", ["se", "drop_path", "drop_block", "act2"])
def test_step_added_to_a_fused_timm_block_is_not_skipped(name):
    stock, model = stock_and_fused(ZOO["timm-basic"](), threshold=None)
    for each in (stock, model):
        setattr(each.layer1[0], name, nn.Hardtanh())
    assert_same_in_both_modes(model, stock, images(size=64))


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
def test_editing_a_fused_chain_is_no_error(edit):
    stages = [(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), act()) for act in (nn.ReLU, nn.SiLU)]
    stock, model = stock_and_fused(
        nn.Sequential(nn.Conv2d(3, 3, 1), *stages[0], *stages[1]), **TARGET
    )
    x = images()
    EDITS[edit](stock), EDITS[edit](model)
    assert_close(model(x), stock(x))
    torch.compiler.reset()
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), stock(x))
    assert_close(revert(model)(x), stock(x))
    assert repr(model) == repr(stock)


@pytest.mark.parametrize("prepare", [lambda head: head, convert])
def test_new_head_with_norms_of_its_own_is_no_error_and_frees_the_old(prepare):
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
        lambda m: m.__setitem__(1, nn.Identity()),
        lambda m: m.insert(2, nn.AvgPool2d(2)),
    ],
)
def test_parting_a_fused_pair_gives_what_it_gives_in_the_stock_model(edit):
    (stock, model), x = stock_and_fused(small_cnn(), threshold=None), images()
    edit(stock), edit(model)
    assert_same_in_both_modes(model, stock, x)
    assert_close(revert(model)(x), stock(x))


def test_fused_resnet_whose_relus_were_replaced_still_reverts():
    (stock, model), x = stock_and_fused(ZOO["torchvision-basic"]()), images()
    for module in list(model.modules()):
        if hasattr(module, "relu"):
            module.relu = nn.ReLU()
    assert_close(model(x), stock(x))
    assert not fused(convert(model))
    assert_close(revert(model)(x), stock(x))
