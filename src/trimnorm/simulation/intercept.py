"""Hand the operands of each layer's product to a rounder, without changing the model.

Hooks note which module is running, and a function mode catches its call of `F.linear` or its like.
So the weight is the one that the layer really uses, however it is tied, parametrised or
standardised, and no parameter is ever written to.
"""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import mha
from torch.overrides import TorchFunctionMode

from trimnorm._torch import base_of_view
from trimnorm.common.hooks import LeftBehind
from trimnorm.common.layer_patterns import is_conv1d
from trimnorm.errors import UserError
from trimnorm.simulation.layers import Inventory, inside

_PLAIN = F.linear, F.conv1d, F.conv2d, F.conv3d
_TRANSPOSED = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
_MATRIX_PRODUCTS = torch.addmm, torch.mm, torch.matmul, Tensor.mm, Tensor.matmul, Tensor.__matmul__
_ATTENTION = inspect.signature(F.multi_head_attention_forward)
_busy: WeakSet[nn.Module] = WeakSet()


class Site(NamedTuple):
    """One of a layer's products. Most layers have one; every call of the layer shares it."""

    layer: str
    place: Hashable = 0


class Handler(Protocol):
    active: set[str]  # the layers to hand over

    def enter(self, layer: str) -> None: ...

    def input(self, site: Site, x: Tensor, channels: int) -> Tensor:
        """`channels` is the dimension that the product sums over."""

    def weight(self, site: Site, weight: Tensor) -> Tensor:
        """Always of shape (out, in, ...)."""


@contextmanager
def intercepted(inventory: Inventory, handler: Handler) -> Iterator[None]:
    layers = inventory.layers
    if any(layer in _busy for layer in layers.values()):
        raise UserError(
            "this model is already inside trimnorm.simulate; leave that block first, "
            "or use a copy of the model"
        )
    mode = _Products(inventory, handler)
    # Their holders too: some use a layer's weight without calling the layer.
    paths = [name.split(".") for name in layers]
    watched = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
    with ExitStack() as stack:
        _busy.update(layers.values())
        stack.callback(_busy.difference_update, layers.values())
        # Even if that loads the compiler: it would trace the mode wrongly, if first used in here.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)  # it is one fused call, with nothing to catch
        stack.callback(mode.unwind, 0)  # no hook runs after a KeyboardInterrupt
        for name in watched & inventory.modules.keys():
            module = inventory.modules[name]
            start, end = (LeftBehind(hook, name) for hook in (mode.start, mode.end))
            stack.enter_context(module.register_forward_pre_hook(start))
            stack.enter_context(module.register_forward_hook(end, prepend=True, always_call=True))
        yield


@dataclass
class _Call:
    name: str
    products: int = 0


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


class _Products(TorchFunctionMode):
    """In force while a watched module runs, also when checkpointing runs it again in backward."""

    def __init__(self, inventory: Inventory, handler: Handler) -> None:
        super().__init__()
        self.layers, self.handler, self.running = inventory.layers, handler, _Running()
        self.owners: dict[Tensor, str] = {
            parameter: name
            for name, layer in self.layers.items()
            for key, parameter in layer.named_parameters(recurse=False)
            if key == "weight"
        }

    def start(self, name: str, *call: Any) -> None:
        if not self.running.calls:
            self.__enter__()
        self.running.calls.append(_Call(name))
        self.handler.enter(name)

    def end(self, name: str, *call: Any) -> None:
        calls = self.running.calls
        if calls and calls[-1].name == name:  # unless an earlier hook raised before `start`
            self.unwind(len(calls) - 1)

    def unwind(self, depth: int) -> None:
        if self.running.calls and not depth:
            self.__exit__(None, None, None)
        del self.running.calls[depth:]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _PLAIN or func in _TRANSPOSED:
            return self._product(func, *args, **kwargs)
        if func is F.multi_head_attention_forward:
            return self._attention(func, _ATTENTION.bind(*args, **kwargs).arguments)
        if func in _MATRIX_PRODUCTS and len(args) == 2 + (func is torch.addmm):
            *bias, x, weight = args
            if self._applies(x, weight) and (site := self._site(weight, turned=True)):
                args = *bias, self.handler.input(site, x, -1), self.handler.weight(site, weight.T).T
        return func(*args, **kwargs)

    def _owner(self, weight: Tensor) -> str | None:
        """The layer whose weight this is, or is a slice or the transpose of."""
        return self.owners.get(weight, self.owners.get(base_of_view(weight)))

    def _applies(self, x: Any, weight: Any) -> bool:
        """Whether `x @ weight` takes an input through a layer's weight."""
        if not isinstance(weight, Tensor) or weight.dim() != 2 or self._owner(x) is not None:
            return False
        running = self.layers.get(self.running.calls[-1].name)
        return self._owner(weight) is not None or (running is not None and is_conv1d(running))

    def _site(self, weight: Tensor, *, turned: bool) -> Site | None:
        """`turned` says that the product takes the weight as (in, out)."""
        call = self.running.calls[-1]
        name = call.name if call.name in self.layers else self._owner(weight)
        if name is None or name not in self.handler.active:
            return None
        if name == call.name:
            call.products += 1
            return Site(name, call.products - 1)
        # A tied decoder's inputs are not the encoder's, so each way to use it has its own scale.
        offset = None if weight in self.owners else weight.storage_offset()
        return Site(name, (call.name, turned, weight.shape, offset))

    def _product(self, func: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        usable = weight.is_floating_point() and weight.dim() > 1 and weight.numel()
        if usable and (site := self._site(weight, turned=func in _TRANSPOSED)):
            input = self.handler.input(site, input, 1 - weight.dim())
            if func in _TRANSPOSED:
                swap = partial(_swap_channels, args[4] if args[4:] else kwargs.get("groups", 1))
                weight = swap(self.handler.weight(site, swap(weight)))
            else:
                weight = self.handler.weight(site, weight)
        return func(input, weight, *args, **kwargs)

    def _attention(self, func: Any, given: dict[str, Any]) -> Any:
        """A mode cannot see the products inside this function, so they are rounded around it."""
        name = inside(self.running.calls[-1].name, "in_proj")
        if name in self.handler.active:
            for place, key in enumerate(("query", "key", "value")):
                given[key] = self.handler.input(Site(name, place), given[key], -1)
            weights = "q_proj_weight", "k_proj_weight", "v_proj_weight", "in_proj_weight"
            for place, key in enumerate(weights):
                if given.get(key) is not None:
                    given[key] = self.handler.weight(Site(name, place), given[key])
        site = Site(inside(self.running.calls[-1].name, "out_proj"))
        if name not in self.layers or site.layer not in self.handler.active:
            return func(**given)
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        heads, attention = func(**given | {"out_proj_weight": identity, "out_proj_bias": None})
        heads, weight = self.handler.input(site, heads, -1), self.handler.weight(site, weight)
        return F.linear(heads, weight, bias), attention


def _swap_channels(groups: int, weight: Tensor) -> Tensor:
    """Between (in, out / groups, ...) and (out, in / groups, ...)."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
