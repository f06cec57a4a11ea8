"""Small models, and the comparisons that the surgery tests share."""

import copy
from unittest import mock

import torch
from torch import nn

from trimnorm.layers.base import FilteredNorm
from trimnorm.surgery import convert

TARGET = {"target_mean": 0.5, "target_std": 2.0}


def images(count=6, size=16):
    x = torch.randn(count, 3, size, size)
    x[0, :, 0, 0] = 40
    return x


def small_cnn(**second_norm):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 6, 3),
        nn.BatchNorm2d(6, **second_norm),
        nn.SiLU(),
    )


def torchvision_resnet(block="BasicBlock"):
    from torchvision.models import resnet

    model = resnet.ResNet(getattr(resnet, block), [1, 1, 1, 1])
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128 * getattr(resnet, block).expansion, 5)
    return model


def timm_resnet(block="BasicBlock", **options):
    from timm.models import resnet

    return resnet.ResNet(
        getattr(resnet, block), (1, 1, 1, 1), channels=(8, 8, 8, 8), num_classes=5, **options
    )


def timm_norm_act(**options):
    from timm.layers import BatchNormAct2d

    return nn.Sequential(nn.Conv2d(3, 4, 3), BatchNormAct2d(4, **options))


def timm_efficientnet():
    import timm

    return timm.create_model("test_efficientnet", num_classes=5)


ZOO = {
    "chain": small_cnn,
    "torchvision-basic": torchvision_resnet,
    "torchvision-bottleneck": lambda: torchvision_resnet("Bottleneck"),
    "timm-basic": timm_resnet,
    "timm-bottleneck": lambda: timm_resnet("Bottleneck"),
    "timm-efficientnet": timm_efficientnet,
}


@torch.no_grad()
def trained(model):
    """Move every norm's tensors off their starting values, and switch to eval mode."""
    for layer in model.modules():
        if "Norm" in type(layer).__name__ and not isinstance(layer, nn.Sequential):
            for name in ("weight", "running_var"):
                if getattr(layer, name, None) is not None:
                    getattr(layer, name).uniform_(0.5, 1.5)
            for name in ("bias", "running_mean"):
                if getattr(layer, name, None) is not None:
                    getattr(layer, name).normal_(std=0.3)
    return model.eval()


@torch.no_grad()
def train_output(model, x):
    return copy.deepcopy(model).train()(x)


def filtered(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, FilteredNorm)}


def fused(model, x=None):
    """The activation that each norm applies in a training call of a copy of the model."""
    model, found, settings = copy.deepcopy(model).train(), {}, FilteredNorm._settings
    names = {layer: name for name, layer in filtered(model).items()}

    def noting(layer, activation=None):
        if activation is not None:
            found[names[layer]] = activation
        return settings(layer, activation)

    with mock.patch.object(FilteredNorm, "_settings", noting), torch.no_grad():
        model(images(2, 64) if x is None else x)
    return found


def net():
    """A chain that ends on a convolution, and so shows whatever goes wrong before it."""
    return trained(small_cnn().append(nn.Conv2d(6, 2, 1)))


def stock_and_fused(model, **options):
    return trained(model), convert(copy.deepcopy(model), fuse=True, **options)


def snapshot(model):
    """All that surgery may change, in a form that `==` compares."""
    modules = [
        (name, type(m), m.training, sorted(vars(m)), len(m._forward_pre_hooks), repr(m))
        for name, m in model.named_modules()
    ]
    return modules, {key: value.tolist() for key, value in model.state_dict().items()}


def assert_close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
