"""Look at the tensors that pass through a layer, and at their gradients."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from trimnorm._torch import base_of_view
from trimnorm.common.hooks import after, before
from trimnorm.inspection.measure.selection import float_tensors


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
