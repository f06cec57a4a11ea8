"""Move activations and residual sums into the norms before them, and back out.

A fused activation leaves an `nn.Identity` in its place, so indices and state-dict keys stay.
"""

import itertools
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch import nn

from trimnorm._torch import child_slots, has_backward_hooks, has_forward_hooks, hook_attributes
from trimnorm.errors import UserError
from trimnorm.kernels.activations import name_of
from trimnorm.surgery.bookkeeping import FUSED, FUSION, Fusion, fusion_of, watched
from trimnorm.surgery.callers import taken_apart
from trimnorm.surgery.kinds import is_norm_act, qualified_name
from trimnorm.surgery.recipes import Link, Recipe


class _InsideBlock(nn.Identity):
    """Stands for the activation after a residual sum, which a block's last norm has taken on."""

    def forward(self, input: Any) -> Any:
        raise UserError(
            "this activation is part of a fused residual block, whose last norm applies it after "
            "the sum; call the whole block, or convert the model without fuse=True"
        )


def fuse(model: nn.Module, norms: Collection[nn.Module], spare: dict[nn.Module, Any]) -> None:
    """Fuse those of `norms` that are safe to fuse. `spare` is the result of `unfuse`."""
    fuser = _Fuser(model, norms, spare)
    recipes = _recipes()
    for module in list(model.modules()):
        if module in norms and is_norm_act(module):
            fuser.fuse_norm_act(module)
        elif module in fuser.taken_apart or "forward" in vars(module):
            continue
        elif is_chain(module):
            fuser.fuse_chain(module)
        elif type(module) in recipes:
            fuser.fuse_block(module, recipes[type(module)])
        elif qualified_name(type(module)) == "torchvision.models._utils.IntermediateLayerGetter":
            fuser.fuse_backbone(module)


def unfuse(model: nn.Module) -> dict[nn.Module, Any]:
    """Put the activations back, and return the placeholder that each had."""
    spare = {}
    for owner, placeholder, fusion in list(_fusions(model)):
        vars(placeholder).pop(FUSION, None)
        # A slice, a trace or the model that this one was cut from may hold the placeholder too.
        placeholder.__class__ = type(fusion.activation)
        for constant in fusion.activation.__constants__:  # such as `inplace`
            setattr(placeholder, constant, getattr(fusion.activation, constant))
        spare[fusion.activation] = placeholder
        vars(fusion.activation).update(hook_attributes(placeholder), training=placeholder.training)
        for name, child in child_slots(owner).items():
            if child is placeholder:
                child_slots(owner)[name] = fusion.activation
        for norm in fusion.norms:
            if vars(norm).pop(FUSED, False):
                norm.activation = None
        if fusion.block_class is not None and isinstance(owner, fusion.block_class):
            owner.__class__ = fusion.block_class
    return spare


def fused_norms(model: nn.Module) -> set[nn.Module]:
    """The norms whose activation `unfuse` would take back."""
    return {norm for _, _, fusion in _fusions(model) for norm in fusion.norms}


def is_chain(module: nn.Module) -> bool:
    """Whether a call runs the children one after the other, and does nothing else."""
    methods = "forward", "__iter__", "__call__"
    return "forward" not in vars(module) and all(
        getattr(type(module), name, None) is getattr(nn.Sequential, name) for name in methods
    )


class _Fuser:
    def __init__(
        self, model: nn.Module, norms: Collection[nn.Module], spare: dict[nn.Module, Any]
    ) -> None:
        self.norms, self.spare = norms, spare
        self.taken_apart = taken_apart(model)
        self.uses = Counter(
            child for owner in model.modules() for child in child_slots(owner).values()
        )

    def fuse_chain(self, chain: nn.Module) -> None:
        # Not across nested chains: the output of an inner one would change.
        steps = [
            name for name, child in child_slots(chain).items() if not self._is_skippable(child)
        ]
        for previous, name in itertools.pairwise(steps):
            self._absorb([child_slots(chain)[previous]], chain, name)

    def fuse_backbone(self, backbone: Any) -> None:
        """A detector's backbone: a chain that also returns some of the values on the way."""
        for previous, name in itertools.pairwise(list(backbone)):
            if previous not in backbone.return_layers:
                self._absorb([backbone[previous]], backbone, name)

    def fuse_block(self, block: nn.Module, recipe: Recipe) -> None:
        if list(type(block).forward.__code__.co_names) != recipe.reads.split():
            return
        for link in recipe.links:
            self._fuse_link(block, link)
        if recipe.residual_link is not None:
            self._fuse_link(block, recipe.residual_link, recipe.fused_class)

    def fuse_norm_act(self, layer: Any) -> None:
        if layer.activation is None and self._is_skippable(layer.drop):
            self._absorb([layer], layer, "act")

    def _fuse_link(self, block: nn.Module, link: Link, fused_class: type | None = None) -> None:
        between = [getattr(block, name) for name in link.between]
        if fused_class is None:
            clear = all(self._is_skippable(module) for module in between)
        else:
            clear = all(module is None for module in between)
        if clear:
            norms = [getattr(block, name) for name in link.norms]
            self._absorb(norms, block, link.activation, fused_class)

    def _absorb(
        self, norms: Sequence[Any], owner: nn.Module, name: str, fused_class: type | None = None
    ) -> None:
        # A norm-act layer that takes in its own activation keeps its output.
        if not all(norm is owner or self._is_free(norm) for norm in norms):
            return
        activation = getattr(owner, name)
        if name_of(activation) is None or not self._is_unwatched(activation):
            return
        for norm in norms:
            norm.activation = name_of(activation)
            setattr(norm, FUSED, True)
        placeholder = self.spare.get(activation, nn.Identity()).train(activation.training)
        placeholder.__class__ = _InsideBlock if fused_class else nn.Identity
        record = Fusion(activation, tuple(norms), type(owner) if fused_class else None)
        setattr(placeholder, FUSION, record)
        child_slots(owner)[name] = placeholder
        if fused_class is not None:
            owner.__class__ = fused_class

    def _is_free(self, norm: Any) -> bool:
        """Whether this norm's output may change."""
        return (
            norm in self.norms
            and norm.activation is None
            and not is_norm_act(norm)
            and self._is_unwatched(norm)
        )

    def _is_skippable(self, module: nn.Module | None) -> bool:
        return type(module) is nn.Identity and not _has_hooks(module)

    def _is_unwatched(self, module: nn.Module) -> bool:
        return self.uses[module] == 1 and not _has_hooks(module)


def _has_hooks(module: nn.Module) -> bool:
    return "forward" in vars(module) or has_forward_hooks(module) or has_backward_hooks(module)


def _fusions(model: nn.Module) -> Iterator[tuple[nn.Module, Any, Fusion]]:
    """Each placeholder with its owner, also where something else has since taken its place."""
    for owner in model.modules():
        for child in dict.fromkeys([*owner.children(), *watched(owner).values()]):
            if fusion := fusion_of(child):
                yield owner, child, fusion


def _recipes() -> dict[type[nn.Module], Recipe]:
    recipes = {}
    if "torchvision.models.resnet" in sys.modules:
        from trimnorm.surgery import torchvision_blocks

        recipes.update(torchvision_blocks.RECIPES)
    if "timm.models.resnet" in sys.modules:
        from trimnorm.surgery import timm_layers

        recipes.update(timm_layers.RECIPES)
    return recipes
