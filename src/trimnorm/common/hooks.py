"""Read-only module hooks, which are removed when their `ExitStack` closes."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import nn

from trimnorm._torch import compiler_is_loaded


class TransientHook(partial):
    """A hook that is inert in a pickle or a deep copy of its model."""

    def __reduce__(self) -> tuple[Callable, tuple]:
        # A stand-in that takes any arguments, does nothing, and loads without trimnorm.
        return getattr, (nullcontext(), "__exit__")


def before(
    stack: ExitStack,
    module: nn.Module,
    look: Callable[[tuple, dict], None],
    *,
    once: bool = False,
    prepend: bool = False,
) -> None:
    """Call `look(args, kwargs)` before each call of the module, or `once` before the next one.

    With `prepend` it runs ahead of the hooks that the module has already.
    """

    def hook(called: nn.Module, args: tuple, kwargs: dict) -> None:
        if called is module:  # a shallow copy shares the module's hooks
            look(args, kwargs)
            if once:
                handle.remove()

    handle = module.register_forward_pre_hook(_eager(hook), prepend=prepend, with_kwargs=True)
    stack.enter_context(handle)


def after(stack: ExitStack, module: nn.Module, look: Callable[[tuple, object], None]) -> None:
    """Call `look(args, output)` after each call, before a later layer can overwrite the output."""

    def hook(called: nn.Module, args: tuple, output: object) -> None:
        if called is module:
            look(args, output)

    stack.enter_context(module.register_forward_hook(_eager(hook)))


def _eager(hook: Callable[..., None]) -> TransientHook:
    return TransientHook(torch.compiler.disable(hook) if compiler_is_loaded() else hook)
