"""Run modules in turn, with a norm and its activation in one call where nothing could tell.

Nothing is remembered between calls: each looks at the modules that are there now.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from trimnorm._torch import has_hooks, is_intercepted
from trimnorm.common.operations import has_replaced_forward
from trimnorm.kernels.activations import ACTIVATIONS, name_of
from trimnorm.layers.base import FilteredNorm

# As they are on import, since some tools replace a forward on its class.
_KNOWN_FORWARDS = (
    FilteredNorm.forward,
    nn.Identity.forward,
    *(row.module.forward for row in ACTIVATIONS.values()),
)


def run_steps(modules: Iterable[nn.Module], x: Any) -> Any:
    """What `nn.Sequential(*modules)` gives."""
    steps: list[Any] = [module for module in modules if not is_idle(module)]
    activation = None
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if activation is not None:  # the norm before this step has applied it
            activation = None
        elif _is_free_norm(step) and (activation := fusible(step, following, x)):
            x = step._normalise(x, None, activation)
        else:
            x = step(x)
    return x


def end_block(block: Any, norm: Any, activation: nn.Module, out: Tensor, x: Tensor) -> Tensor:
    """The end of a ResNet block: activation(norm(out) + shortcut)."""
    # First, fused or not: ranks must reach their synchronised norms in one order.
    shortcut = x if block.downsample is None else block.downsample(x)
    name = fusible(norm, activation, out) if _is_free_norm(norm) else None
    if name is not None and shortcut.shape == out.shape:
        # The stock block adds in place, and so keeps the dtype of `out` under autocast.
        return norm._normalise(out, shortcut.to(out.dtype), name)
    out = norm(out)
    out += shortcut
    return activation(out)


def fusible(norm: Any, module: Any, x: Any) -> str | None:
    """The activation that `norm` may apply in place of this module, if any."""
    if not (norm._fuse and norm.training) or norm.activation is not None or is_intercepted(x):
        return None
    name = name_of(module)
    return name if name is not None and _is_untouched(module) else None


def is_idle(module: nn.Module) -> bool:
    return type(module) is nn.Identity and _is_untouched(module)


def _is_free_norm(module: nn.Module) -> bool:
    return isinstance(module, FilteredNorm) and _is_untouched(module)


def _is_untouched(module: nn.Module) -> bool:
    """Whether a call would run a forward that we know, and nothing else."""
    return (
        type(module).forward in _KNOWN_FORWARDS
        and not has_replaced_forward(module)
        and not has_hooks(module)
    )
