"""Hooks that only look, and that go away with the `ExitStack` they were put on."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from trimnorm._torch import compiler_is_loaded


def before(
    stack: ExitStack, module: nn.Module, look: Callable[[tuple, dict], None], *, once: bool = False
) -> None:
    """Call `look(args, kwargs)` ahead of the module, which may then overwrite its input."""

    def hook(called: nn.Module, args: tuple, kwargs: dict) -> None:
        if called is module:  # not a shallow copy
            look(args, kwargs)
            if once:
                handle.remove()

    handle = stack.enter_context(module.register_forward_pre_hook(_wrapped(hook), with_kwargs=True))


def after(stack: ExitStack, module: nn.Module, look: Callable[[tuple, Any], None]) -> None:
    """Call `look(args, output)` before any later layer can overwrite the output."""

    def hook(called: nn.Module, args: tuple, output: Any) -> None:
        if called is module:
            look(args, output)

    stack.enter_context(module.register_forward_hook(_wrapped(hook)))


class LeftBehind(partial):
    """A hook that a saved or deep-copied model does not take along."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A stand-in that takes any arguments, does nothing, and loads without trimnorm.
        return getattr, (nullcontext(), "__exit__")


def _wrapped(hook: Callable[..., None]) -> Callable[..., None]:
    return LeftBehind(torch.compiler.disable(hook) if compiler_is_loaded() else hook)
