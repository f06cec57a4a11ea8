"""Make a converted model raise if one of its filtered norms has been swapped for a stock one.

The layers themselves refuse the tools that they can (see `FilteredBatchNorm`). This check is for
the others, such as timm's `unfreeze` and `convert_splitbn_model`, or folding by hand.
"""

from torch import nn
from torch.utils.hooks import RemovableHandle

from trimnorm._torch import child_slots, forward_pre_hooks
from trimnorm.errors import UserError
from trimnorm.layers.base import FilteredNorm
from trimnorm.layers.norm_types import norm_type
from trimnorm.surgery.kinds import is_timm_norm_act

# An attribute of each parent of filtered norms: those children by name, as `convert` left them.
# It is on the parent, so that replacing a whole part of the model, such as its head, is no error.
_EXPECTED = "_trimnorm_watched"


class ReplacementCheck:
    """A forward pre-hook that compares the children of some submodules with the expected ones."""

    handle: RemovableHandle  # unpickling it also keeps later hooks from taking this one's key

    def __init__(self, parents: list[tuple[str, ...]]) -> None:
        self.parents = parents  # each as its path from the hooked module

    def __call__(self, model: nn.Module, args: tuple) -> None:
        for path in self.parents:
            parent: nn.Module | None = model
            for name in path:
                parent = None if parent is None else child_slots(parent).get(name)
            if parent is not None:
                for name, layer in parent.__dict__.get(_EXPECTED, {}).items():
                    if child_slots(parent).get(name) is not layer:
                        self.check(parent, layer, (*path, name))

    def check(self, parent: nn.Module, old: nn.Module, path: tuple[str, ...]) -> None:
        """Raise if the child that took the old layer's place lacks its filter or its activation."""
        new = child_slots(parent).get(path[-1])
        kept = any(module is old for module in parent.modules())  # `in` breaks a compiled graph
        if new is None or kept or not isinstance(old, FilteredNorm):
            return  # deleted, moved, wrapped or reverted
        message = f"filtered norm {'.'.join(path)!r} has been replaced by a {type(new).__name__}"
        new_type = None if isinstance(new, FilteredNorm) else norm_type(new)
        holds_act = is_timm_norm_act(old) and not isinstance(old.act, nn.Identity)
        loses_activation = old.activation is not None or (holds_act and not is_timm_norm_act(new))
        if loses_activation and (new_type or isinstance(new, nn.Identity)):
            raise UserError(
                f"{message}, and the activation inside it is lost; call trimnorm.revert(model) "
                "before folding, freezing or replacing such layers"
            )
        if new_type == "batch":
            raise UserError(
                f"{message}, which does not filter. Call trimnorm.convert(model) to filter again, "
                "or trimnorm.revert(model) to go on with stock layers"
            )


def install(model: nn.Module) -> None:
    """Expect the filtered norms that the model has now, in place of any earlier ones."""
    # The children get a hook too: `forward_features` and Lightning's steps never call the model.
    hosts = dict.fromkeys([model, *model.children(), *remove(model)])
    for parent in model.modules():
        children = child_slots(parent).items()
        if norms := {name: child for name, child in children if isinstance(child, FilteredNorm)}:
            vars(parent)[_EXPECTED] = norms
    for host in hosts:
        names = [name for name, module in host.named_modules() if _EXPECTED in vars(module)]
        if names and not isinstance(host, FilteredNorm):
            check = ReplacementCheck([tuple(name.split(".")) if name else () for name in names])
            check.handle = host.register_forward_pre_hook(check)


def remove(model: nn.Module) -> list[nn.Module]:
    """Remove every check from the model, and return the modules that had one."""
    hosts = []
    for module in model.modules():
        vars(module).pop(_EXPECTED, None)
        for hook in forward_pre_hooks(module):
            if isinstance(hook, ReplacementCheck):
                hook.handle.remove()
                hosts.append(module)
    return hosts
