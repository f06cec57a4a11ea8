"""Hooks that only look, and that go away with the `ExitStack` they were put on."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm._torch import base_of_view, compiler_is_loaded
from trimnorm.inspection.measure.selection import float_tensors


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


def watch_layer(
    stack: ExitStack, name: str, module: nn.Module, see: Callable[[str, str, Tensor, Any], None]
) -> None:
    """Call `see(name, role, tensor, source)` on the layer's first float input and all its outputs.

    An output's source is the layer's first argument.
    """

    def see_input(args: tuple, kwargs: dict) -> None:
        for _, x in float_tensors((args, kwargs)):
            return see(name, "input", x, None)

    def see_outputs(args: tuple, output: Any) -> None:
        for role, x in float_tensors(output, "output"):
            see(name, role, x, args[0] if args else None)

    before(stack, module, see_input)
    after(stack, module, see_outputs)


def on_gradient(x: Tensor, look: Callable[[Tensor], None]) -> None:
    """Call `look` with the gradient of x as it is now, even if it is later changed in place."""
    shape, base = x.shape, base_of_view(x)
    # Changing a view in place cuts its own node out of the graph, but not its base's.
    whole = base is not None and base.numel() == x.numel() and base.grad_fn is not None
    if base is not None and whole and base.is_contiguous() and x.is_contiguous():
        x = base

    def hook(gradient: Tensor | None) -> None:
        if gradient is not None:
            look(gradient.reshape(shape))

    if x.grad_fn is not None:  # a hook on a leaf would outlive the step
        x.register_hook(hook)


class _LeftBehind(partial):
    """A hook that a saved or deep-copied model does not take along."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A stand-in that takes any arguments, does nothing, and loads without trimnorm.
        return getattr, (nullcontext(), "__exit__")


def _wrapped(hook: Callable[..., None]) -> Callable[..., None]:
    return _LeftBehind(torch.compiler.disable(hook) if compiler_is_loaded() else hook)
