"""What a fused norm needs from an open `trimnorm.compress` block (`compression/block.py`)."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor


class Block(Protocol):
    """A norm calls these in order, in eager mode, for a call that autograd records."""

    bits: int

    def accepts(self, x: Tensor) -> bool:
        """Whether to save codes in place of the norm's input `x`.

        Must be false while any default saved-tensor hooks are set, such as checkpointing's.
        """

    def replaced(self, x: Tensor, nbytes: int) -> None:
        """The norm holds `nbytes` of codes in place of `x`."""

    def rebuilds(self, y: Tensor, rebuild: Callable[[], Tensor]) -> None:
        """Until `y` changes, `rebuild()` approximates it from those codes, at no cost in memory."""

    def pack(self, tensor: Tensor) -> object:
        """The block's saved-tensor hook, for what an activation after a residual has to save."""

    def unpack(self, packed: object) -> Tensor:
        """The inverse of `pack`."""


current: ContextVar[Block | None] = ContextVar("trimnorm_block", default=None)
