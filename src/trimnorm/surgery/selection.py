"""Choose layers by name, and name them in messages."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from trimnorm.errors import UserError
from trimnorm.surgery.kinds import is_norm

Choice = str | Iterable[str] | Callable[[str, nn.Module], bool] | None
_NAMES_SHOWN = 5


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"expected the model, a torch.nn.Module, got {type(model).__name__}")


def named_norms(model: nn.Module, choice: Choice = None) -> dict[nn.Module, str]:
    """The chosen norm layers, each once, with their names."""
    check_model(model)
    norms = [item for item in model.named_modules(remove_duplicate=False) if is_norm(item[1])]
    if choice is not None:
        is_chosen = _predicate(choice, [name for name, _ in norms])
        norms = [(name, layer) for name, layer in norms if is_chosen(name, layer)]
    named: dict[nn.Module, str] = {}
    for name, layer in norms:
        named.setdefault(layer, name)
    return named


def label(name: str, layer: nn.Module) -> str:
    kind = type(layer).__name__
    return f"{name!r} ({kind})" if name else f"this {kind}"


def listed(labels: Sequence[str]) -> str:
    more = len(labels) - _NAMES_SHOWN
    return ", ".join(labels[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _predicate(choice: Choice, names: list[str]) -> Callable[[str, nn.Module], bool]:
    if callable(choice) and not isinstance(choice, nn.Module | type):
        return choice
    many = isinstance(choice, Iterable) and not isinstance(choice, str)
    patterns = []
    for pattern in choice if many else [choice]:  # type: ignore[union-attr]
        if not isinstance(pattern, str):
            raise UserError(
                'layers must be name patterns such as "layer4" or ["*.bn1", "stem"], or a '
                f"function of (name, layer), got {type(pattern).__name__}"
            )
        if names and not any(_matches(name, pattern) for name in names):
            nearest = difflib.get_close_matches(pattern, names, n=3, cutoff=0)
            raise UserError(
                f"layers={pattern!r} matches no norm layer; the nearest names are "
                f"{', '.join(map(repr, nearest))}, and * matches anything"
            )
        patterns.append(pattern)
    return lambda name, _: any(_matches(name, pattern) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    """A pattern chooses a layer, or a module with all that it holds."""
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")
