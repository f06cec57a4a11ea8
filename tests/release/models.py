"""Tiny models that between them hold every class a pickle can name, and what we record of each."""

from collections.abc import Callable
from typing import NamedTuple

import timm.layers
import timm.models.resnet
import torch
import torchvision.models.resnet
from torch import nn

import trimnorm
from tests.surgery.models import fused

ADVICE = "the model is trained|eval outputs change"  # what `convert` says of trained models
NO_FLOOR = {"variance_floor": 0}  # the releases' default, which a state dict does not hold


def conv():
    return nn.Conv2d(4, 4, 1, bias=False)


def chain():
    return nn.Sequential(
        nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU()),
        nn.Sequential(conv(), nn.Unflatten(2, (2, 2)), nn.BatchNorm3d(4), nn.SiLU()),
        nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(4, momentum=None)),
    )


def by_hand():
    return nn.Sequential(
        trimnorm.FilteredBatchNorm2d(4, threshold=2, target_std=0.5, activation="silu", **NO_FLOOR),
        conv(),
        trimnorm.SyncFilteredBatchNorm(4, threshold=None, activation="relu"),
        conv(),
        trimnorm.FilteredGroupNorm(2, 4, threshold=3, activation="silu", **NO_FLOOR),
    )


def blocks(resnet):
    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8))
    return nn.Sequential(resnet.BasicBlock(4, 4), resnet.Bottleneck(4, 2, downsample=shortcut))


def norm_act():
    norm = timm.layers.BatchNormAct2d
    return nn.Sequential(conv(), norm(4), conv(), norm(4, act_layer=nn.Tanh))


def stem():
    """torchvision's ResNet, of which only the stem is left."""
    model = torchvision.models.resnet18()
    model.conv1, model.bn1, model.fc = conv(), nn.BatchNorm2d(4), nn.Linear(4, 2)
    model.layer1 = model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    return model


class Case(NamedTuple):
    layers: Callable[[], nn.Module]
    conversion: dict | None

    def build(self):
        return self.layers() if self.conversion is None else self.convert(self.layers())

    def convert(self, model):
        return trimnorm.convert(model, **{"threshold": 2} | NO_FLOOR | (self.conversion or {}))


FUSE = {"fuse": True}
CASES = {
    "plain": Case(chain, {}),
    "fused": Case(chain, FUSE),
    "scaled": Case(chain, {"target_mean": 0.5, "target_std": 2, "variance_floor": 0.5}),
    "sync": Case(chain, {"sync": True} | FUSE),
    "group": Case(chain, {"groups": 2} | FUSE),
    "saved-while-watched": Case(chain, {}),
    "by-hand": Case(by_hand, None),
    "torchvision-blocks": Case(lambda: blocks(torchvision.models.resnet), FUSE),
    "timm-blocks": Case(lambda: blocks(timm.models.resnet), FUSE),
    "timm-norm-act": Case(norm_act, FUSE),
    "timm-norm-act-sync": Case(norm_act, {"sync": True}),
    "timm-norm-act-group": Case(norm_act, {"groups": 2}),
}
# Stored by the second release only.
LATER_CASES = {
    "torchvision-stem": Case(stem, FUSE),
    "few-channels-group": Case(chain, {"groups": 32}),
}


def activations(model, x):
    """Those that a training call applies inside the norms, and those that it runs as modules."""
    inside, idle = fused(model, x), set()
    modules = dict(model.named_modules())
    for norm in inside:
        if modules[norm].activation is None:  # so it stood in for an activation of its owner
            owner = norm if hasattr(modules[norm], "act") else norm.rpartition(".")[0]
            idle.update(modules[owner].children())
    return {
        name: inside.get(name) if hasattr(module, "activation") else type(module).__name__
        for name, module in modules.items()
        if hasattr(module, "activation")
        or (isinstance(module, nn.ReLU | nn.SiLU) and module not in idle)
    }


@torch.no_grad()
def evaluate(model, x):
    return model.eval()(x)


def train_step(model, x):
    x = x.clone().requires_grad_()
    output = model.train()(x)
    output.sin().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()
    return {"output": output.detach(), "input_gradient": x.grad, "state": model.state_dict()}


def revert(model):
    if any(isinstance(module, nn.GroupNorm) for module in model.modules()):
        trimnorm.convert(model, threshold=None)  # no stock layer filters in eval mode
    return trimnorm.revert(model)
