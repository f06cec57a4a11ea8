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
    timm_norm_act,
    timm_resnet,
    torchvision_resnet,
    train_output,
    trained,
)
from trimnorm.kernels.activations import ACTIVATIONS
from trimnorm.surgery import convert


def fused_like_unfused(model, x=None, **options):
    """Fuse; check keys, outputs and gradients against the unfused model; name what was fused."""
    model, x = trained(model).double(), (images(size=64) if x is None else x).double()
    plain = convert(copy.deepcopy(model), **options)
    convert(model, fuse=True, **options)
    assert list(model.state_dict()) == list(plain.state_dict())
    results = []
    for each in (model, plain):
        torch.manual_seed(1)
        outputs = each.eval()(x), each.train()(x)
        gradients = torch.autograd.grad(outputs[1].sin().sum(), list(each.parameters()))
        results.append((outputs, gradients, each.state_dict()))
    assert_close(*results, 1e-8)
    return fused(model, x)


def test_chain_fuses_relu_and_silu():
    assert fused_like_unfused(small_cnn(), **TARGET) == {"1": "relu", "4": "silu"}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation_of_the_table_fuses(name):
    row = ACTIVATIONS[name]
    model = nn.Sequential(nn.BatchNorm2d(3), row.module())
    assert fused_like_unfused(model, images()) == {"0": name}


@pytest.mark.parametrize("name", ZOO)
def test_fused_model_has_the_stock_modules_under_the_stock_names(name):
    model = ZOO[name]()
    before = [(name, module, type(module)) for name, module in model.named_modules()]
    convert(model, fuse=True)
    assert list(model.named_modules()) == [(name, module) for name, module, _ in before]
    for name, module, stock in before:
        assert isinstance(module, stock)
        assert name in filtered(model) or type(module).__name__ == stock.__name__
    assert {layer.activation for layer in filtered(model).values()} == {None}


@pytest.mark.parametrize(("fuse", "training"), [(True, True), (True, False), (False, True)])
def test_activation_runs_on_its_own_and_in_place_except_in_fused_training(fuse, training):
    model = convert(torchvision_resnet(), fuse=fuse).train(training)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(images(2))
    found = [event.name for event in profile.events() if event.name.startswith("aten::relu")]
    assert found == ([] if fuse and training else ["aten::relu_"] * 5)


def test_copies_of_a_subclass_of_sequential_stay_fused():
    from torchvision.ops import Conv2dNormActivation

    model = convert(Conv2dNormActivation(3, 4), fuse=True)
    clone = pickle.loads(pickle.dumps(model))
    assert (type(clone), clone.out_channels, fused(clone)) == (type(model), 4, {"1": "relu"})
    assert repr(clone).startswith("FusedConv2dNormActivation(")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_module_after_a_norm_runs_as_it_is():
    model = nn.Sequential(nn.BatchNorm2d(3), torch.jit.script(nn.ReLU()), *small_cnn())
    assert fused(convert(model, fuse=True)) == {"3": "relu", "6": "silu"}


def test_default_device_does_not_stop_fusion():
    with torch.device("cpu"):
        assert fused(convert(small_cnn(), fuse=True)) == {"1": "relu", "4": "silu"}


def test_timm_resnet_stays_fused_under_its_own_checkpointing():
    model = timm_resnet()
    model.set_grad_checkpointing()
    assert fused_like_unfused(model, images(2, 64))["bn1"] == "relu"


def test_chains_fuse_at_any_depth_and_past_identities():
    from torchvision.ops import Conv2dNormActivation

    model = nn.Sequential(
        nn.Sequential(Conv2dNormActivation(3, 3)),
        nn.BatchNorm2d(3),
        nn.Identity(),
        nn.SiLU(inplace=True),
        nn.SiLU(),
    )
    assert fused_like_unfused(model) == {"0.0.1": "relu", "1": "silu"}


@pytest.mark.parametrize("name", [name for name in ZOO if "basic" in name or "bottle" in name])
def test_resnets_fuse_the_stem_and_every_block(name):
    model = ZOO[name]()
    found = fused_like_unfused(model, images(2, 64))
    assert found == {name: "relu" for name in filtered(model) if "downsample" not in name}


def test_timm_norm_act_layers_fuse():
    model = ZOO["timm-efficientnet"]()
    with_act = [n for n, m in model.named_modules() if type(getattr(m, "act", 0)) is nn.SiLU]
    assert fused_like_unfused(model) == dict.fromkeys(with_act, "silu") != {}


@pytest.mark.parametrize(
    "options", [{"block_args": {"attn_layer": "se"}}, {"drop_path_rate": 0.5}], ids=["se", "drop"]
)
def test_timm_block_with_a_step_before_the_sum_fuses_only_its_first_norm(options):
    found = fused_like_unfused(timm_resnet(act_layer=nn.SiLU, **options))
    assert [name for name in found if name.startswith("layer2")] == ["layer2.0.bn1"]


def test_block_whose_stock_forward_has_changed_is_left(monkeypatch):
    from torchvision.models.resnet import BasicBlock

    monkeypatch.setattr(BasicBlock, "forward", lambda self, x: self.relu(self.bn1(x) - 1))
    assert fused(convert(BasicBlock(3, 3), fuse=True)) == {}


class Altered(nn.Module):
    def forward(self, x):
        out = self.conv1(x)
        out = self.bn1(out)
        out = self.relu(out)
        out = self.conv2(out)
        out = self.bn2(out)
        return out - x if self.downsample is None else out


def test_block_whose_stock_forward_differs_only_in_its_arithmetic_is_left(monkeypatch):
    from torchvision.models.resnet import BasicBlock

    monkeypatch.setattr(BasicBlock, "forward", Altered.forward)
    assert fused_like_unfused(BasicBlock(3, 3), images()) == {}


def test_only_the_chosen_norms_of_a_block_fuse():
    found = fused_like_unfused(torchvision_resnet(), layers="*bn1")
    assert list(found) == ["bn1", "layer1.0.bn1", "layer2.0.bn1"]


def test_shortcut_that_is_broadcast_is_added_as_in_the_stock_block():
    from torchvision.models.resnet import BasicBlock

    block = BasicBlock(3, 3, downsample=nn.AdaptiveAvgPool2d(1))
    assert fused_like_unfused(block, images()) == {"bn1": "relu"}


def test_norms_run_in_one_order_whether_or_not_a_hook_stops_their_fusion(monkeypatch):
    block, order = convert(torchvision_resnet(), fuse=True).layer2[0], []
    monkeypatch.setattr(type(block.bn1), "_group", lambda layer: order.append(layer))
    block(torch.randn(2, 64, 8, 8))
    block.bn2.register_forward_hook(lambda *_: None)
    block(torch.randn(2, 64, 8, 8))
    assert order == [block.bn1, block.downsample[1], block.bn2] * 2


def test_fused_block_keeps_the_stock_dtype_under_autocast():
    from torchvision.models.resnet import BasicBlock

    block = convert(BasicBlock(3, 3), fuse=True)
    with torch.autocast("cpu", torch.bfloat16):
        assert block(images()).dtype == BasicBlock(3, 3)(images()).dtype


@pytest.mark.parametrize(("returned", "expected"), [("relu", True), ("bn1", False)])
def test_detection_backbone_fuses_its_stem_unless_that_is_returned(returned, expected):
    from torchvision.models._utils import IntermediateLayerGetter

    resnet, x = trained(torchvision_resnet()), images()
    resnet.relu.inplace = False
    body = IntermediateLayerGetter(resnet, {returned: "stem", "layer1": "deep"})
    outputs = body(x)
    assert ("bn1" in fused(convert(body, fuse=True))) == expected
    assert_close(body(x), outputs)
    assert_close(train_output(body, x), train_output(convert(copy.deepcopy(body)), x))


def test_converting_some_layers_again_leaves_the_others_fused():
    model = convert(small_cnn(), fuse=True)
    assert fused(convert(model, layers="1")) == {"4": "silu"}
    assert type(model[2]) is nn.ReLU


def test_activation_that_torchs_sync_norm_holds_but_never_runs_stays_off():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(timm_norm_act())
    assert fused_like_unfused(model, images()) == {}


class Skipping(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x)) + self[0](x)


class Leaky(nn.ReLU):
    def forward(self, x):
        return nn.functional.leaky_relu(x)


class Calling(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())

    def forward(self, x):
        return x if self.body is None else self.body(x)


class Indexing(Calling):
    def forward(self, x):
        return self.body(x) + self.body[0](x)


class Iterating(Calling):
    def forward(self, x):
        return sum(x := layer(x) for layer in self.body)


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Calling()

    def forward(self, x):
        return self.inner(x) + self.inner.body[1](x)


class Listing(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList([nn.Sequential(nn.BatchNorm2d(3), nn.ReLU())])

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return x


class IndexingTwice(Listing):
    def forward(self, x):
        return self.stages[0](x) + self.stages[0][0](x)


class Unpacking(Listing):
    def forward(self, x):
        for norm, act in self.stages:
            x = act(norm(x) + x)
        return x


class Tapping(nn.Sequential):
    def before_activation(self, x):
        return self[0](x)


class OpeningBlocks(nn.Module):
    def __init__(self):
        from torchvision.models.resnet import BasicBlock

        super().__init__()
        self.blocks = nn.Sequential(BasicBlock(3, 3))

    def forward(self, x):
        for block in self.blocks:
            x = block.bn2(block.conv2(block.bn1(block.conv1(x))))
        return x


def shared_norm():
    norm = nn.BatchNorm2d(3)
    return nn.Sequential(norm, nn.ReLU(), norm)


def shared_activation():
    relu = nn.ReLU()
    return nn.Sequential(nn.BatchNorm2d(3), relu, nn.Conv2d(3, 3, 1), relu)


def hooked(name):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Identity(), nn.ReLU())
    model.get_submodule(name).register_forward_hook(lambda module, args, output: output - 1)
    return model


UNSAFE = {
    "hook on the norm": lambda: hooked("0"),
    "hook between": lambda: hooked("1"),
    "hook on the activation": lambda: hooked("2"),
    "chain with its own forward": lambda: Skipping(nn.BatchNorm2d(3), nn.ReLU()),
    "activation with its own forward": lambda: nn.Sequential(nn.BatchNorm2d(3), Leaky()),
    "other activation": lambda: nn.Sequential(nn.BatchNorm2d(3), nn.Tanh()),
    "dropout before the activation": lambda: timm_norm_act(drop_layer=nn.Dropout),
}


@pytest.mark.parametrize("case", UNSAFE)
def test_unsafe_pair_is_left_unfused(case):
    assert fused_like_unfused(UNSAFE[case](), images()) == {}


OPENED = {
    "shared norm": shared_norm,
    "shared activation": shared_activation,
    "chain that is called": Calling,
    "chain in a list": Listing,
    "chain that is indexed": Indexing,
    "chain that is reached into": Reaching,
    "chain in a list that is indexed twice": IndexingTwice,
    "chain that indexes itself": lambda: Tapping(nn.BatchNorm2d(3), nn.ReLU()),
}


@pytest.mark.parametrize("case", OPENED)
def test_pair_fuses_in_a_call_of_its_chain_whatever_else_uses_its_halves(case):
    assert list(fused_like_unfused(OPENED[case](), images()).values()) == ["relu"]


@pytest.mark.parametrize("build", [Iterating, Unpacking, OpeningBlocks])
def test_halves_that_are_called_one_by_one_do_their_own_work(build):
    assert fused_like_unfused(build(), images()) == {}


def test_stem_that_an_encoder_runs_piece_by_piece_is_right_and_fused():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torchvision_resnet()

        def forward(self, x):
            return self.net(x) + self.net.relu(self.net.fc.bias.clone())

    found = fused_like_unfused(Encoder(), images())
    assert "net.bn1" in found
    assert "net.layer1.0.bn2" in found


def test_copy_keeps_a_class_that_a_tool_has_derived_from_an_owners():
    model, x = convert(small_cnn(), fuse=True), images()

    class Doubled(type(model)):
        def forward(self, x):
            return 2 * super().forward(x)

    model.__class__ = Doubled
    assert_close(copy.deepcopy(model)(x), model(x))
