"""Make a fusing subclass of a stock class, with the same name, children and attributes."""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from types import FunctionType
from typing import ClassVar, SupportsIndex, cast

from torch import Tensor, fx, nn

from trimnorm.surgery.fused.pairs import run_in_order


class Fused(nn.Module):
    """A mixin that goes ahead of a stock class, and has a fusing rewrite of one of its methods."""

    _METHOD: ClassVar[str] = "forward"
    # The `source_digest` of the stock method that the rewrite matches. If a new release of the
    # library changes that method, its class is left unfused.
    _DIGEST: ClassVar[str]
    _stock: ClassVar[tuple[type[nn.Module], Callable]]  # the stock class, and that method

    @classmethod
    def unfused_class(cls) -> type[nn.Module]:
        """Return the stock class. A further subclass, as FSDP makes, is not ours to undo."""
        return cls._stock[0] if "_stock" in vars(cls) else cls

    def _may_fuse(self, x: object) -> bool:
        """Whether to run the rewrite. Hooks have no say here, as they may differ between ranks."""
        stock, method = self._stock
        return (
            self.training and not isinstance(x, fx.Proxy) and getattr(stock, self._METHOD) is method
        )

    def _get_name(self) -> str:
        return f"Fused{super()._get_name()}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        if self.unfused_class() is type(self):
            return super().__reduce_ex__(protocol)
        # Pickle cannot import a class that was made at run time, so store how to make it again.
        return new_fused, type(self).__bases__, self.__getstate__()


class FusedSequential(Fused):
    """Fuses each norm with an activation that directly follows it."""

    _DIGEST = "11c26555da74"

    def forward(self, input: Tensor) -> Tensor:
        if not self._may_fuse(input):
            return super().forward(input)
        return run_in_order(cast(nn.Sequential, self), input)


def subclass(mixin: type[Fused], stock: type[nn.Module]) -> type[nn.Module]:
    """Return the class made of both, or `stock` if its method is not what the mixin rewrites."""
    return _make_subclass(mixin, stock, getattr(stock, mixin._METHOD))  # type: ignore[arg-type]


def new_fused(mixin: type[Fused], stock: type[nn.Module]) -> nn.Module:
    """Return an empty instance of `subclass(mixin, stock)`. Pickled models name this function."""
    return object.__new__(subclass(mixin, stock))


@functools.cache
def _make_subclass(mixin: type[Fused], stock: type[nn.Module], method: Callable) -> type[nn.Module]:
    if source_digest(method) != mixin._DIGEST:
        return stock
    namespace = {"_stock": (stock, method), "__module__": __name__, "__doc__": stock.__doc__}
    return type(stock.__name__, (mixin, stock), namespace)


def source_digest(method: Callable) -> str | None:
    """Return a digest of a function's statements, whatever its docstring, comments and layout."""
    if not isinstance(method, FunctionType):
        return None
    try:  # from the code object, since `getsource` looks through a wrapper to what it wraps
        [definition] = ast.parse(textwrap.dedent(inspect.getsource(method.__code__))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    statements = definition.body[1:] if ast.get_docstring(definition) else definition.body
    return hashlib.sha256("\n".join(map(ast.unparse, statements)).encode()).hexdigest()[:12]
