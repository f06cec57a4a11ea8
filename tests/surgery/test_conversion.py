import copy
import re
import warnings

import pytest
import torch
from torch import nn

from tests.surgery.models import (
    TARGET,
    ZOO,
    assert_close,
    filtered,
    images,
    small_cnn,
    snapshot,
    timm_norm_act,
    train_output,
    trained,
)
from trimnorm import layers
from trimnorm.errors import UserError
from trimnorm.surgery import calibrate, convert, revert, status


@pytest.mark.parametrize("name", ZOO)
def test_trained_model_keeps_its_eval_outputs(name):
    model, x = trained(ZOO[name]()), images()
    expected = model(x)
    assert convert(model, **TARGET) is model
    assert len(filtered(model)) == len(status(model)) > 0
    assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("stock", "ours", "shape"),
    [
        (nn.BatchNorm1d, layers.FilteredBatchNorm1d, (40, 3)),
        (nn.BatchNorm2d, layers.FilteredBatchNorm2d, (4, 3, 5, 5)),
        (nn.BatchNorm3d, layers.FilteredBatchNorm3d, (4, 3, 2, 3, 4)),
        (nn.SyncBatchNorm, layers.SyncFilteredBatchNorm, (4, 3, 9)),
    ],
)
def test_fresh_bare_layer_becomes_the_layer_that_the_constructor_builds(stock, ours, shape):
    settings = {"threshold": 2, "variance_floor": 0.5, **TARGET}
    layer, built = convert(stock(3, 1e-3, 0.3), **settings), ours(3, 1e-3, 0.3, **settings)
    x = torch.randn(shape)
    assert type(layer) is ours
    assert torch.equal(layer(x), built(x))
    assert_close(layer.state_dict(), built.state_dict(), 1e-6)
    assert layer.eps == built.eps


def test_trained_layer_keeps_its_train_outputs_without_a_filter():
    model, x = trained(small_cnn()), images()
    expected = train_output(model, x)
    assert_close(train_output(convert(model, threshold=None, **TARGET), x), expected)


def test_statistics_decide_what_is_trained_and_not_the_step_count():
    layer = nn.BatchNorm2d(2)
    layer.running_var.fill_(3)  # as from a checkpoint older than num_batches_tracked
    assert convert(layer, target_std=2).weight.tolist() == [0.5, 0.5]
    layer = nn.BatchNorm2d(2)
    nn.init.constant_(layer.weight, 3)
    assert convert(layer, target_std=2).weight.tolist() == [3, 3]


def test_only_a_trained_model_is_told_to_calibrate():
    with pytest.warns(UserWarning, match=r"trimnorm\.calibrate"):
        model = convert(trained(small_cnn()))
    with warnings.catch_warnings(action="error"):
        convert(small_cnn(), **TARGET)
        convert(model, fuse=True)  # the same filter as before


def test_optimizer_built_before_still_trains_the_layers():
    model = trained(small_cnn()).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    convert(model, fuse=True, **TARGET)
    before = model[1].weight.clone()
    model(images()).square().mean().backward()
    optimizer.step()
    assert not torch.equal(model[1].weight, before)


def test_hooks_modes_and_requires_grad_stay():
    model, calls = small_cnn(), []
    model[1].register_forward_hook(lambda *_: calls.append("forward"))
    model[4].eval().requires_grad_(False)
    convert(model, fuse=True)(images())
    assert calls == ["forward"]
    assert [(m.training, m.weight.requires_grad) for m in filtered(model).values()] == [
        (True, True),
        (False, False),
    ]


def test_checkpoints_of_the_stock_model_load_both_ways():
    stock, x = trained(ZOO["timm-efficientnet"]()), images()
    model = convert(ZOO["timm-efficientnet"](), fuse=True).eval()
    model.load_state_dict(stock.state_dict())
    assert_close(model(x), stock(x))
    stock.load_state_dict(model.state_dict())


def test_converting_again_applies_the_new_settings():
    x = images()
    for start in (small_cnn(), trained(small_cnn())):
        once = convert(copy.deepcopy(start), threshold=2, target_std=0.3)
        twice = convert(start, target_mean=-1, target_std=7, sync=True, fuse=True)
        convert(twice, threshold=2, target_std=0.3)
        assert snapshot(twice)[0] == snapshot(once)[0]
        assert_close(twice.state_dict(), once.state_dict(), 1e-5)
        assert_close(train_output(twice, x), train_output(once, x))


def test_shared_layer_absorbs_the_target_once():
    norm = nn.BatchNorm2d(3)
    model, x = trained(nn.Sequential(norm, nn.Tanh(), norm)), images()
    expected = model(x)
    assert_close(convert(model, **TARGET)(x), expected)


def test_sync_batch_norm_keeps_its_process_group():
    group = object()
    layer = convert(nn.SyncBatchNorm(3, process_group=group))
    assert type(layer) is layers.SyncFilteredBatchNorm
    assert layer.process_group is group


def test_meta_model_converts_and_initialises_later():
    with torch.device("meta"):
        model = convert(small_cnn(), **TARGET)
    model.to_empty(device="cpu")[1].reset_parameters()
    assert_close(model[1].state_dict(), layers.FilteredBatchNorm2d(4, **TARGET).state_dict())


def test_model_built_in_inference_mode_converts():
    x = images()
    with torch.inference_mode():
        model = trained(small_cnn())
        expected = model(x)
    convert(model, **TARGET)
    with torch.inference_mode():
        assert_close(model(x), expected)


@pytest.mark.parametrize("options", [{}, {"sync": True}, {"fuse": True}])
@pytest.mark.parametrize("act_layer", [nn.ReLU, nn.GELU])
def test_timm_norm_act_keeps_its_activation_and_dropout(act_layer, options):
    model = timm_norm_act(act_layer=act_layer, drop_layer=lambda: nn.Dropout(0.5))
    x = images()
    torch.manual_seed(1)
    expected = train_output(model, x)
    convert(model, threshold=None, **options)
    torch.manual_seed(1)
    assert_close(train_output(model, x), expected)


def test_timm_sync_norm_act_converts_and_reverts():
    from timm.layers import SyncBatchNormAct, convert_sync_batchnorm

    model, x = trained(convert_sync_batchnorm(timm_norm_act())), images()
    expected = model(x)
    assert isinstance(convert(model, **TARGET)[1], layers.SyncFilteredBatchNorm)
    assert_close(model(x), expected)
    assert type(revert(model)[1]) is SyncBatchNormAct


def frozen_models():
    from timm.layers.norm_act import FrozenBatchNormAct2d
    from torchvision.ops import FrozenBatchNorm2d

    for frozen in (FrozenBatchNorm2d, FrozenBatchNormAct2d):
        yield trained(nn.Sequential(frozen(3, eps=0.1), nn.BatchNorm2d(3)))


def test_frozen_norm_is_left_and_reported():
    for model in frozen_models():
        with pytest.warns(UserWarning, match=r"left frozen: '0'.*frozen=True"):
            convert(model)
        assert list(filtered(model)) == ["1"]
        assert status(model)[0].note == "frozen"


def test_frozen_norm_converts_with_its_own_eps_when_asked():
    for model in frozen_models():
        x, checkpoint = images(), copy.deepcopy(model.state_dict())
        expected = model(x)
        convert(model, frozen=True).load_state_dict(checkpoint)
        assert model[0].eps == 0.1
        assert_close(convert(model, **TARGET)(x), expected)
        assert_close(revert(copy.deepcopy(model))(x), expected)
        model.train()(x).square().sum().backward()
        assert model[0].weight.grad is not None
        assert status(model)[0].filtering


def test_frozen_norm_with_zero_eps_evaluates_and_says_why_it_cannot_train():
    from torchvision.ops import FrozenBatchNorm2d

    layer, x = trained(FrozenBatchNorm2d(3, eps=0.0)), images()
    expected = layer(x)
    assert_close(calibrate(convert(layer, frozen=True, **TARGET), [x])(x), expected)
    with pytest.raises(UserError, match="eps must be greater than 0"):
        layer.train()(x)


def test_unknown_subclass_is_left_and_named():
    class Doubled(nn.BatchNorm2d):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.BatchNorm2d(3)
    patched.forward = torch.relu
    model = nn.Sequential(Doubled(3), patched, nn.BatchNorm2d(3))
    with pytest.warns(UserWarning, match=r"'0' \(Doubled\), '1' \(BatchNorm2d\)"):
        convert(model)
    assert list(filtered(model)) == ["2"]


@pytest.mark.parametrize("lazy", [nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d])
def test_lazy_norm_is_refused_until_it_has_taken_shape(lazy):
    model = nn.Sequential(lazy()).eval()
    with pytest.raises(UserError, match=r"'0'.*lazy.*run one batch"):
        convert(model)
    model(torch.randn(2, 3, *[4] * int(lazy.__name__[-2])))
    assert list(filtered(convert(model))) == ["0"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("bn1", ["bn1"]),
        ("layer1", ["layer1.0.bn1", "layer1.0.bn2"]),
        (["*.downsample.*", "layer1.*.bn2"], ["layer1.0.bn2", "layer2.0.downsample.1"]),
        (lambda name, m: m.num_features == 128 and "bn" in name, ["layer2.0.bn1", "layer2.0.bn2"]),
    ],
)
def test_layers_are_chosen_by_pattern_or_predicate(choice, expected):
    assert list(filtered(convert(ZOO["torchvision-basic"](), layers=choice))) == expected


@pytest.mark.parametrize(
    ("choice", "expected"),
    [("BatchNorm1d", ["2"]), ("*Norm2d", ["0.0", "1"]), ("ModuleList", ["0.0"]), ("*1*", ["1"])],
)
def test_pattern_that_names_no_layer_chooses_by_type(choice, expected):
    model = nn.Sequential(nn.ModuleList([nn.BatchNorm2d(2)]), nn.BatchNorm2d(2), nn.BatchNorm1d(2))
    assert list(filtered(convert(model, layers=choice))) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1}, "greater than 1"),
        ({"target_std": 0}, "target_std"),
        ({"groups": 0}, "positive integer"),
        ({"groups": True}, "positive integer"),
        ({"layers": ["1", "44"]}, "'44' matches no norm layer; the nearest names are '4'"),
        ({"layers": nn.BatchNorm2d}, "must be patterns"),
        ({"layers": re.compile("1")}, "must be patterns"),
        ({"layers": []}, "nothing to convert"),
        (TARGET, r"'4' \(BatchNorm2d\) has no γ and β"),
    ],
)
def test_an_error_leaves_the_whole_model_as_it_was(options, message):
    model = trained(small_cnn(affine=False))
    before = snapshot(model)
    with pytest.raises(UserError, match=message):
        convert(model, fuse=True, **options)
    assert snapshot(model) == before


def test_layer_without_affine_converts_where_nothing_needs_absorbing():
    model, x = trained(small_cnn(affine=False)), images()
    expected = model(x)
    assert torch.equal(convert(model)(x), expected)
    assert len(filtered(convert(small_cnn(affine=False), **TARGET))) == 2


def test_trained_layer_without_running_statistics_is_refused_unless_the_change_is_accepted():
    model, x = trained(small_cnn(track_running_stats=False)), images()
    before, expected = snapshot(model), model(x)
    with pytest.raises(UserError, match=r"'4'.*no running statistics"):
        convert(model)
    assert snapshot(model) == before
    assert_close(convert(model, threshold=None, **TARGET)(x), expected)
    with pytest.warns(UserWarning, match="eval outputs change.*'4'"):
        assert convert(model)[4].threshold == 4


def test_layer_without_statistics_in_a_model_that_has_run_is_refused_too():
    model = small_cnn(track_running_stats=False, affine=False)
    model(images())
    with pytest.raises(UserError, match=r"'4'.*no running statistics"):
        convert(model)


def test_weight_that_cannot_take_the_change_is_refused():
    from torch.nn.utils import prune

    pruned = trained(small_cnn())
    prune.l1_unstructured(pruned[4], "weight", 0.5)
    with pytest.raises(UserError, match=r"weight of '4'.*pruning"):
        convert(pruned, **TARGET)
    tied = trained(nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3)))
    tied[1].weight = tied[0].weight
    with pytest.raises(UserError, match="shared"):
        convert(tied, layers="0", target_std=2)
    with pytest.raises(UserError, match=r"not be finite in torch\.float16"):
        convert(trained(small_cnn()).half(), target_std=1e-3)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(2, 2), "nothing to convert: no batch norm"),
        (nn.GroupNorm(2, 4), "nothing to convert: pass groups="),
        ({}, "expected the model"),
    ],
)
def test_nothing_to_convert_is_an_error(model, message):
    with pytest.raises(UserError, match=message):
        convert(model)


def test_mask_rcnn_with_frozen_norms_converts_calibrates_and_trains():
    from torchvision.models.detection import MaskRCNN
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    limits = {"rpn_post_nms_top_n_test": 2, "box_batch_size_per_image": 2}
    model = trained(MaskRCNN(backbone, 2, min_size=64, max_size=64, **limits))
    with pytest.raises(UserError, match=r"nothing to convert: left frozen.* and 15 more"):
        convert(model)

    x = images(1, 64)
    expected = backbone(x)
    convert(model, frozen=True, fuse=True)
    calibrate(model, [[x[0]]], forward=lambda model, batch: model(batch))
    assert_close(backbone(x), expected, 1e-3)
    target = {
        "boxes": torch.tensor([[8.0, 8, 40, 40]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64),
    }
    assert sum(model.train()([x[0]], [target]).values()).isfinite()
    assert all(layer.filtering for layer in status(model))
