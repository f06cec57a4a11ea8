"""How the forward of a known module leads from its norms to its activations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn


class Link(NamedTuple):
    """Names of children: each of `norms` feeds `activation`, and nothing else does."""

    norms: Sequence[str]
    activation: str
    between: Sequence[str] = ()  # these must be absent or nn.Identity


class Recipe(NamedTuple):
    reads: str  # the names in the forward that this was written for
    links: Sequence[Link]
    residual_link: Link | None = None  # a link that adds the shortcut on its way
    fused_class: type[nn.Module] | None = None  # whose forward passes `residual=` there


def add_shortcut(block: Any, norm: nn.Module, out: Tensor, x: Tensor) -> Tensor:
    """The end of a fused ResNet block."""
    shortcut = x if block.downsample is None else block.downsample(x)
    # The stock block adds in place, and so keeps the dtype of `out` under autocast.
    return norm(out, residual=shortcut.to(out.dtype))
