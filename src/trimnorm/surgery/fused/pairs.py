"""Run modules in order, with a norm and its activation in one call where nothing could tell.

Nothing is remembered between calls, so a model can be edited or hooked at any time.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from trimnorm._torch import has_hooks, is_intercepted
from trimnorm.common.operations import has_replaced_forward
from trimnorm.kernels.activations import ACTIVATIONS, name_of
from trimnorm.layers.base import FilteredNorm

# Taken at import, since some tools replace a forward on its class.
_KNOWN_FORWARDS = (
    FilteredNorm.forward,
    nn.Identity.forward,
    *(row.module.forward for row in ACTIVATIONS.values()),
)


def run_in_order(modules: Iterable[nn.Module], x: Tensor) -> Tensor:
    """Return what `nn.Sequential(*modules)(x)` gives."""
    steps = [module for module in modules if not does_nothing(module)]
    activation = None
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        if activation is not None:  # the norm before this step has applied it
            activation = None
        elif (
            isinstance(step, FilteredNorm)
            and _is_unobserved(step)
            and (activation := fusible_activation(step, following, x))
        ):
            x = step._normalise(x, None, activation)
        else:
            x = step(x)
    return x


def end_residual_block(
    norm: nn.Module, activation: nn.Module, downsample: nn.Module | None, out: Tensor, x: Tensor
) -> Tensor:
    """Return `activation(norm(out) + downsample(x))`, the end of a ResNet block with input `x`."""
    # The shortcut runs first, fused or not: all ranks must reach synchronised norms in one order.
    shortcut = x if downsample is None else downsample(x)
    if isinstance(norm, FilteredNorm) and _is_unobserved(norm):
        name = fusible_activation(norm, activation, out)
        if name is not None and shortcut.shape == out.shape:
            # The stock block adds in place, and so keeps the dtype of `out` under autocast.
            return norm._normalise(out, shortcut.to(out.dtype), name)
    out = norm(out)
    out += shortcut
    return activation(out)


def fusible_activation(norm: FilteredNorm, module: nn.Module | None, x: Tensor) -> str | None:
    """Return the activation that `norm` may apply to `x` in place of `module`, if there is one."""
    if not (norm._fuse and norm.training) or norm.activation is not None or is_intercepted(x):
        return None
    name = name_of(module)
    return name if name is not None and module is not None and _is_unobserved(module) else None


def does_nothing(module: nn.Module) -> bool:
    """Return whether the module is an `nn.Identity` whose call can be left out."""
    return type(module) is nn.Identity and _is_unobserved(module)


def _is_unobserved(module: nn.Module) -> bool:
    """Whether a call of the module would run a forward that we know, and nothing else."""
    return (
        type(module).forward in _KNOWN_FORWARDS
        and not has_replaced_forward(module)
        and not has_hooks(module)
    )
