"""Choose layers by pattern, for `layers=` in `convert` and `inspect` and `skip=` in `simulate`."""

import difflib
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from torch import nn

from trimnorm.errors import UserError

Layers = str | Iterable[str] | Callable[[str, nn.Module], bool] | None
Named = list[tuple[str, nn.Module]]


def choose_layers(
    modules: Named,
    layers: Layers,
    is_norm: Callable[[nn.Module], bool],
    *,
    only_norms: bool,
    argument: str = "layers",
    noun: str = "norm layer",
) -> Named:
    """Return the modules that the user's patterns or function choose.

    Args:
        modules: All of the model's modules, as `named_modules()` yields them.
        layers: Shell-style patterns for names or types, or a function of (name, module). None
            chooses all that `is_norm` accepts.
        is_norm: Says which modules are chosen by default.
        only_norms: Choose only those. A match on any other module then chooses those inside it.
        argument: The name of the user's argument, for errors.
        noun: What to call the modules that `is_norm` accepts, for errors.
    """
    norms = [(name, module) for name, module in modules if is_norm(module)]
    candidates = norms if only_norms else modules
    if layers is None:
        return norms
    if callable(layers) and not isinstance(layers, type | nn.Module):
        return [(name, module) for name, module in candidates if layers(name, module)]
    patterns = layers if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    names, chosen = [name for name, _ in candidates], set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise UserError(
                f'{argument} must be patterns for names or types, such as "layer4" or ["*.bn1", '
                f'"BatchNorm1d"], or a function of (name, layer), got {type(pattern).__name__}'
            )
        named = {name for name, _ in modules if name == pattern or fnmatchcase(name, pattern)}
        typed = {name for name, module in modules if fnmatchcase(type(module).__name__, pattern)}
        # Names go first where a match changes the model: "*1*" does not mean every BatchNorm1d.
        found = (_within(names, named) or _within(names, typed)) if only_norms else named | typed
        if names and not found:
            nearest = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
            raise UserError(
                f"{argument}={pattern!r} matches no {noun if only_norms else 'layer'}; the nearest "
                f"names are {', '.join(map(repr, nearest))}. A type such as "
                f"{type(candidates[-1][1]).__name__!r} works too, and * matches anything"
            )
        chosen |= found
    return [(name, module) for name, module in candidates if name in chosen]


def is_conv1d(module: nn.Module) -> bool:
    """Return whether this is Hugging Face's `Conv1D`, a linear layer with a weight of (in, out)."""
    named = any(kind.__name__ == "Conv1D" for kind in type(module).__mro__)
    return named and getattr(getattr(module, "weight", None), "ndim", None) == 2


def _within(names: list[str], holders: set[str]) -> set[str]:
    """Return those of `names` that are one of the `holders`, or inside one."""
    inside = tuple(f"{holder}." for holder in holders)
    return {name for name in names if name in holders or name.startswith(inside)}
