import copy
import pickle
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.surgery.models import (
    TARGET,
    assert_close,
    filtered,
    images,
    small_cnn,
    snapshot,
    timm_norm_act,
    trained,
)
from trimnorm import backend
from trimnorm.errors import UserError
from trimnorm.layers import FilteredGroupNorm
from trimnorm.study.arms.replacements import group_norm
from trimnorm.study.schema import NormConfig
from trimnorm.surgery import convert, revert, status

pytestmark = pytest.mark.filterwarnings("ignore:eval outputs change")


def test_batch_norms_become_the_group_norms_that_the_constructor_builds():
    model = small_cnn()
    weight, built = model[1].weight, copy.deepcopy(model)
    built[1] = FilteredGroupNorm(2, 4, threshold=2, **TARGET)
    built[4] = FilteredGroupNorm(3, 6, threshold=2, **TARGET)  # 4 does not divide 6
    convert(model, groups=4, threshold=2, fuse=True, **TARGET)
    x = images(count=1)
    assert model[1].weight is weight
    assert [key for key in model.state_dict() if key != "1.num_groups"] == list(built.state_dict())
    assert_close(model(x), built(x))
    assert [layer.filtering for layer in status(model)] == [True, True]


def test_group_norm_is_converted_only_when_asked_and_keeps_its_groups():
    model = nn.Sequential(nn.BatchNorm2d(6), nn.GroupNorm(2, 6))
    assert list(filtered(convert(model))) == ["0"]
    convert(model, groups=3)
    assert [(type(m), m.num_groups) for m in model] == [
        (FilteredGroupNorm, 3),
        (FilteredGroupNorm, 2),
    ]
    assert convert(model, threshold=3)[1].threshold == 3


def test_trained_layers_are_told_that_their_outputs_change():
    for layer in (nn.BatchNorm2d(4), nn.GroupNorm(2, 4)):
        with pytest.warns(UserWarning, match="eval outputs change.*'0'"):
            convert(trained(nn.Sequential(layer)), groups=2)


def test_group_norms_keep_their_function_without_a_filter():
    from timm.layers import GroupNorm, GroupNorm1, GroupNorm1Act, GroupNormAct

    norms = nn.GroupNorm(2, 4), GroupNorm(4, 2), GroupNorm1(4), GroupNormAct(4, 2), GroupNorm1Act(4)
    x = torch.randn(2, 4, 5, 5)
    for layer in map(trained, norms):
        stock, expected = type(layer), layer(x)
        convert(layer, groups=32, threshold=None, fuse=True, **TARGET)
        assert isinstance(layer, FilteredGroupNorm)
        assert_close(layer(x), expected)
        assert type(revert(layer)) is stock
        assert_close(layer(x), expected)


def test_timm_batch_norm_act_becomes_a_group_norm_with_its_activation():
    model, x = timm_norm_act(), images()
    expected = F.group_norm(model[0](x), 2).relu()
    assert_close(convert(model, groups=2, threshold=None)(x), expected)
    assert_close(revert(model)(x), expected)


def test_groups_of_one_value_are_refused():
    layer = convert(nn.BatchNorm1d(1), groups=8)
    assert layer(torch.randn(4, 1, 30)).std() > 0.9
    with pytest.raises(UserError, match="one value in each of 1 groups"):
        layer(torch.randn(4, 1))


@pytest.mark.parametrize(
    ("channels", "groups"), [(1, 1), (3, 1), (9, 3), (16, 8), (32, 16), (48, 24), (256, 32)]
)
def test_convert_and_a_study_choose_the_same_groups(channels, groups):
    assert (
        group_norm(nn.BatchNorm2d(channels), NormConfig(norm="group", groups=32)).num_groups
        == groups
    )
    assert convert(nn.BatchNorm2d(channels), groups=32).num_groups == groups


def narrow():
    return pickle.loads(pickle.dumps(convert(nn.Sequential(nn.BatchNorm2d(16)), groups=32)))


# A plain dict has lost the metadata, as after renaming its keys or a trip through safetensors.
@pytest.mark.parametrize("stored", [copy.deepcopy, dict])
def test_checkpoint_brings_its_groups_and_keeps_them_when_saved_again(stored):
    released = trained(nn.Sequential(FilteredGroupNorm(16, 16)))  # as the first release converted
    today, x = trained(narrow()), torch.randn(2, 16, 6, 6)
    model, again, by_hand = narrow(), narrow(), copy.deepcopy(released)
    model.load_state_dict(stored(released.state_dict()) | {"0.num_groups": torch.tensor(16)})
    for source, expected in (model, released(x)), (today, today(x)):
        for target in again, by_hand:
            with warnings.catch_warnings(action="error"):
                target.load_state_dict(stored(source.state_dict()))
            assert torch.equal(target(x), expected)
    assert by_hand.state_dict()["0.num_groups"] == 8
    assert (
        vars(revert(convert(again, threshold=None))[0]).keys() == vars(nn.GroupNorm(8, 16)).keys()
    )


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(("groups", "line"), [(8, 0), (16, 1)])
def test_ambiguous_checkpoint_is_refused_with_a_line_for_each_reading(groups, line, strict):
    source, model = trained(nn.Sequential(FilteredGroupNorm(groups, 16))), narrow()
    state_dict, before, x = source.state_dict(), snapshot(model), torch.randn(2, 16, 6, 6)
    with pytest.raises(RuntimeError, match="does not record the groups of 0") as error:
        model.load_state_dict(state_dict, strict=strict)
    assert snapshot(model) == before
    exec(re.findall("`(.*?)`", str(error.value))[line], {"state_dict": state_dict, "torch": torch})
    model.load_state_dict(state_dict)
    assert torch.equal(model(x), source(x))


def test_a_batch_norms_checkpoint_leaves_the_groups():
    model = narrow()
    model.load_state_dict(nn.Sequential(nn.BatchNorm2d(16)).state_dict(), strict=False)
    assert model[0].num_groups == 8


def test_filtering_group_norm_cannot_be_reverted():
    with pytest.raises(UserError, match=r"'1'.*no running statistics"):
        revert(convert(small_cnn(), groups=2))


def test_layer_whose_tensors_alone_were_cut_is_a_layer_of_that_size():
    layer, x = convert(nn.BatchNorm2d(8), groups=2, threshold=None), torch.randn(2, 6, 4, 4)
    layer.weight.data, layer.bias.data = layer.weight[:6], layer.bias[:6]
    assert_close(layer(x), F.group_norm(x, 2))
    layer.num_groups = 4
    with pytest.raises(UserError, match="6 channels do not divide into its 4 groups"):
        layer(x)


@pytest.mark.parametrize("name", ["reference", "torch"])
@pytest.mark.parametrize("groups", [None, 2])
def test_activation_may_change_a_norms_output_in_place(name, groups):
    norm = nn.GroupNorm(groups, 4) if groups else nn.BatchNorm2d(4)
    stock, x = nn.Sequential(norm, nn.ReLU(inplace=True)), torch.randn(2, 4, 6, 6).requires_grad_()
    model = convert(copy.deepcopy(stock), groups=groups, threshold=None)
    with backend(name):
        gradients = [torch.autograd.grad(each(x).sin().sum(), x) for each in (model, stock)]
    assert_close(*gradients)
