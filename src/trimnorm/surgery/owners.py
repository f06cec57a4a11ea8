"""The modules that fuse: each has a forward that hands its children to `steps`.

An owner becomes a subclass of its own class, with the same name, children and attributes.
"""

import functools
import sys
from typing import Any, ClassVar

from torch import fx, nn

from trimnorm.surgery.steps import run_steps


class Fused(nn.Module):
    """Mixed in ahead of a stock class, one of whose methods it replaces."""

    _METHOD: ClassVar[str] = "forward"
    # The names that the stock method reads, in order. If a release of its library changes them,
    # ours may be wrong, and the class is left unfused.
    _READS: ClassVar[str] = ""
    _stock: ClassVar[tuple[type[nn.Module], Any]]  # the class, and that method as we found it

    def _may_fuse(self, x: Any) -> bool:
        """If not, the stock method runs. Hooks have no say here: they may differ between ranks."""
        stock, method = self._stock
        return (
            self.training and not isinstance(x, fx.Proxy) and getattr(stock, self._METHOD) is method
        )

    def _get_name(self) -> str:
        return f"Fused{super()._get_name()}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if unfused_class(self) is type(self):  # a further subclass, which its copies must keep
            return super().__reduce_ex__(protocol)
        return blank, (self._stock[0],), self.__getstate__()  # pickle cannot find a made class


class _Chain(Fused):
    def forward(self: Any, input: Any) -> Any:
        return run_steps(self, input) if self._may_fuse(input) else super().forward(input)


def fused_class(stock: Any) -> Any:
    """The subclass that fuses; `stock` itself if we do not know what its forward does."""
    mixin: Any = _Chain if runs_in_turn(stock) else _known_classes().get(stock)
    if mixin is None:
        return stock
    method = getattr(stock, mixin._METHOD)
    is_known = list(method.__code__.co_names) == mixin._READS.split()
    return _subclass(mixin, stock, method) if is_known else stock


@functools.cache
def _subclass(mixin: Any, stock: Any, method: Any) -> type:
    namespace = {"_stock": (stock, method), "__module__": __name__, "__doc__": stock.__doc__}
    return type(stock.__name__, (mixin, stock), namespace)


def unfused_class(module: nn.Module) -> Any:
    """What `module` was before it became an owner."""
    cls = type(module)  # a further subclass, as FSDP makes, is not ours to undo
    return module._stock[0] if isinstance(module, Fused) and "_stock" in vars(cls) else cls


def blank(stock: type[nn.Module]) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(fused_class(stock))


def runs_in_turn(cls: type) -> bool:
    """Whether a call runs the children one after the other, and does nothing else."""
    methods = "forward", "__iter__", "__call__"
    return all(getattr(cls, name, None) is getattr(nn.Sequential, name) for name in methods)


def _known_classes() -> dict[type[nn.Module], type[Fused]]:
    # These are slow to import, and a model can hold their modules only if they are loaded already.
    known: dict[type[nn.Module], type[Fused]] = {}
    if "torchvision.models.resnet" in sys.modules:
        from trimnorm.surgery import torchvision_blocks

        known |= torchvision_blocks.MIXINS
    if "timm.models.resnet" in sys.modules:
        from trimnorm.surgery import timm_layers

        known |= timm_layers.MIXINS
    return known
