"""The layers that other arms put in a batch norm's place, and the functions that put them there."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from trimnorm._torch import BatchNorm
from trimnorm.layers import FilteredGroupNorm
from trimnorm.study.schema import NormConfig
from trimnorm.surgery.folding import is_trained
from trimnorm.surgery.groups import fitting_groups

_NOISE_SCALES = (1.0, 1.25)
OWN_MARK = "trimnorm_own"  # an attribute and not a wrapper, so that weights keep their names


class NoNorm(nn.Module):
    """A learned bias per channel: the one that the layer before left out because a norm followed.

    A trained norm also leaves its fixed scale, so that a pretrained network keeps its function.
    """

    scale: Tensor
    bias: Tensor | None

    def __init__(self, norm: BatchNorm) -> None:
        super().__init__()
        bias = torch.zeros(norm.num_features) if norm.bias is None else norm.bias.detach().cpu()
        scale = torch.ones(norm.num_features)
        if is_trained(norm) and norm.running_mean is not None and norm.running_var is not None:
            scale = (norm.running_var.cpu() + norm.eps).rsqrt()
            scale = scale if norm.weight is None else scale * norm.weight.detach().cpu()
            bias = bias - scale * norm.running_mean.cpu()
        self.bias = nn.Parameter(bias)
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:  # rounding comes between
            return x * per_channel(self.scale, x)
        return torch.addcmul(per_channel(self.bias, x), x, per_channel(self.scale, x))


class Noise(nn.Module):
    """In training, a·x + b with noise whose distribution moves every step (Santurkar et al.).

    Per step and channel μ ~ U(−0.5, 0.5) and σ ~ U(1, 1.25); per value a ~ N(σ, 0.1) and
    b ~ U(μ − 0.1, μ + 0.1). Evaluation takes the expected value, as dropout's does: the running
    statistics of the next norm were gathered at that scale.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x * (sum(_NOISE_SCALES) / 2)
        mean = per_channel(x.new_empty(x.shape[1]).uniform_(-0.5, 0.5), x)
        deviation = per_channel(x.new_empty(x.shape[1]).uniform_(*_NOISE_SCALES), x)
        scale = torch.empty_like(x).normal_(0.0, 0.1).add_(deviation)
        shift = torch.empty_like(x).uniform_(-0.1, 0.1).add_(mean)
        return torch.addcmul(shift, x, scale)


def group_norm(norm: BatchNorm, arm: NormConfig) -> nn.Module:
    """Return an arm's group norm with a batch norm's γ and β, in the most groups that fit."""
    sizes = fitting_groups(norm.num_features, arm.groups), norm.num_features
    layer = nn.GroupNorm(*sizes, norm.eps, norm.affine)
    if arm.norm == "filtered-group":
        layer = FilteredGroupNorm(
            *sizes,
            norm.eps,
            norm.affine,
            threshold=arm.threshold,
            variance_floor=arm.variance_floor,
        )
    layer.weight, layer.bias = norm.weight, norm.bias
    return layer


def batch_norms(model: nn.Module) -> list[tuple[str, BatchNorm]]:
    """Return a model's batch norms under every name that they have."""
    modules = model.named_modules(remove_duplicate=False)
    return [(name, module) for name, module in modules if isinstance(module, BatchNorm)]


def replace_batch_norms(model: nn.Module, make: Callable[[BatchNorm], nn.Module]) -> None:
    """Put what `make` returns in the place of each batch norm."""
    made: dict[nn.Module, nn.Module] = {}  # a norm that is used twice stays one layer
    for name, norm in batch_norms(model):
        if norm not in made:
            # timm's norms hold their dropout and activation, which have to stay.
            after = list(norm.children())
            made[norm] = nn.Sequential(make(norm), *after) if after else make(norm)
        model.set_submodule(name, made[norm])


def is_own(layer: nn.Module) -> bool:
    """Return whether a user's function built this layer."""
    return OWN_MARK in vars(layer)


def norm_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the layers that an arm has in its norms' places. A user's counts as one layer."""
    kinds = BatchNorm, nn.GroupNorm, NoNorm
    inner = {part for own in filter(is_own, model.modules()) for part in list(own.modules())[1:]}
    return {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, kinds) or is_own(module)) and module not in inner
    }


def add_noise(model: nn.Module) -> None:
    """Follow each batch norm by `Noise`."""
    for norm in {norm for _, norm in batch_norms(model)}:
        add_after(norm, "noise", Noise(), first=True)


def add_after(norm: nn.Module, name: str, module: nn.Module, *, first: bool) -> None:
    """Pass the norm's output through the module, before or after those added earlier."""
    if isinstance(drop := getattr(norm, "drop", None), nn.Module) and not is_own(norm):
        # timm's norm runs its dropout between the norm and the activation.
        norm.drop = nn.Sequential(module, drop) if first else nn.Sequential(drop, module)
    else:
        norm.add_module(name, module)
        norm.register_forward_hook(partial(_through_child, name), prepend=first)


def _through_child(name: str, norm: nn.Module, _: object, output: Tensor) -> Tensor:
    return norm.get_submodule(name)(output)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Shape a value for each channel so that it broadcasts against x."""
    return values.view(-1, *[1] * (x.dim() - 2)).to(x.dtype)
