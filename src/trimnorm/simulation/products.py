"""Catch each product of an input with a layer's weight, without changing the model.

The weight is the one that the operation really gets, however it is tied, parametrised or
standardised, and no parameter is ever written to.
"""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trimnorm._torch import base_of_view
from trimnorm.common.layer_patterns import is_conv1d
from trimnorm.common.operations import Handler, watch_operations
from trimnorm.simulation.layers import Inventory, join

_PLAIN: list[Callable] = [F.linear, F.conv1d, F.conv2d, F.conv3d]
_TRANSPOSED: list[Callable] = [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d]
_MATMULS: list[Callable] = [torch.addmm, torch.mm, torch.matmul]
_MATMULS += [Tensor.mm, Tensor.matmul, Tensor.__matmul__]

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


class Site(NamedTuple):
    """One of a layer's products. Most layers have one, which all their calls share."""

    layer: str
    place: Hashable = 0


class Product(NamedTuple):
    """One call of a linear map or a convolution.

    Attributes:
        site: Where in the model it is.
        x: The input.
        weight: The weight, as (out, in / groups, *kernel) however the layer stores it.
        bias: The bias that the same operation adds, if any.
        run: `run(x, weight)` does the operation on operands of these shapes.
    """

    site: Site
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    run: Callable[[Tensor, Tensor], Tensor]

    @property
    def channel_dim(self) -> int:
        """The dimension of the channels, in the input and the output, counted from the end."""
        return 1 - self.weight.dim()


def catch_products(
    inventory: Inventory, visit: Callable[[Product], Tensor], otherwise: Handler | None = None
) -> AbstractContextManager[None]:
    """Within the block, `visit` computes the model's products, and `otherwise` all the rest."""
    catcher = _Catcher(inventory, visit, otherwise or (lambda f, args, kwargs: f(*args, **kwargs)))
    handlers: dict[Callable, Handler] = {
        **dict.fromkeys(_PLAIN + _TRANSPOSED, catcher.layer),
        **dict.fromkeys(_MATMULS, catcher.matmul),
        F.multi_head_attention_forward: catcher.attention,
    }
    return watch_operations(
        inventory.model, handlers, block="simulate", otherwise=otherwise, around=catcher.running
    )


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Turn a transposed convolution's (in, out / groups, ...) into (out, in / groups, ...)."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


@dataclass
class _Call:
    module: str
    products: int = 0


class _Catcher(threading.local):
    def __init__(
        self, inventory: Inventory, visit: Callable[[Product], Tensor], otherwise: Handler
    ) -> None:
        self.inventory, self.visit, self.otherwise = inventory, visit, otherwise
        self.calls: list[_Call] = []  # of the modules that are running in this thread

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        self.calls.append(_Call(name))
        try:
            yield
        finally:
            self.calls.pop()

    def layer(self, func: Callable, args: tuple, kwargs: dict) -> object:
        """Handle `F.linear`, a convolution, or a transposed one."""
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        x, weight, bias = given.pop("input"), given.pop("weight"), given.pop("bias", None)
        transposed = func in _TRANSPOSED
        site = self._site(weight, turned=transposed)
        if site is None:
            return self.otherwise(func, args, kwargs)

        def swapped(weight: Tensor) -> Tensor:
            groups = args[6] if args[6:] else kwargs.get("groups", 1)
            return swap_channels(weight, groups) if transposed else weight

        def run(x: Tensor, weight: Tensor) -> Tensor:
            return func(x, swapped(weight), bias, *args[3:], **given)

        return self.visit(Product(site, x, swapped(weight), bias, run))

    def matmul(self, func: Callable, args: tuple, kwargs: dict) -> object:
        """Handle `x @ weight`, where the right operand is a layer's and the left one is not."""
        if len(args) == 2 + (func is torch.addmm) and not kwargs:
            *bias, x, weight = args
            if isinstance(weight, Tensor) and weight.dim() == 2 and self._owner(x) is None:
                known = self._owner(weight) is not None
                known = known or is_conv1d(self.inventory.modules[self.calls[-1].module])
                if known and (site := self._site(weight, turned=True)):
                    return self.visit(
                        Product(
                            site,
                            x,
                            weight.T,
                            bias[0] if bias else None,
                            lambda x, weight: func(*bias, x, weight.T),
                        )
                    )
        return self.otherwise(func, args, kwargs)

    def attention(self, func: Callable, args: tuple, kwargs: dict) -> object:
        """Handle torch's attention. No mode sees inside it, so its projections are done here."""
        module = self.calls[-1].module
        if join(module, "in_proj") not in self.inventory.layers:
            return self.otherwise(func, args, kwargs)

        def project(site: Site, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return self.visit(Product(site, x, weight, bias, lambda x, w: F.linear(x, w, bias)))

        given = _ATTENTION.bind(*args, **kwargs).arguments
        keys = "q_proj_weight", "k_proj_weight", "v_proj_weight"
        packed, packed_bias = given["in_proj_weight"], given["in_proj_bias"]
        weights = [given[key] for key in keys] if packed is None else packed.chunk(3)
        biases = [None] * 3 if packed_bias is None else packed_bias.chunk(3)
        for place, key in enumerate(("query", "key", "value")):
            site = Site(join(module, "in_proj"), place)
            given[key] = project(site, given[key], weights[place], biases[place])

        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        given |= dict.fromkeys((*keys, "out_proj_weight"), identity)
        given |= dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias"))
        heads, attention = func(**given | {"use_separate_proj_weight": True})
        return project(Site(join(module, "out_proj")), heads, weight, bias), attention

    def _owner(self, weight: Tensor) -> str | None:
        """The layer whose weight this is, or is a slice or the transpose of."""
        base = base_of_view(weight)
        parameter = weight if base is None or weight in self.inventory.owners else base
        if parameter not in self.inventory.owners and isinstance(parameter, nn.Parameter):
            # An offloaded module gets new parameters at each call.
            module = self.calls[-1].module
            for key, own in self.inventory.modules[module].named_parameters(recurse=False):
                if own is parameter:
                    names = join(module, key), module
                    return next((name for name in names if name in self.inventory.layers), None)
        return self.inventory.owners.get(parameter)

    def _site(self, weight: Tensor, *, turned: bool) -> Site | None:
        """Where a product with this weight belongs. `turned` says that it comes as (in, out)."""
        if not (weight.is_floating_point() and weight.dim() > 1 and weight.numel()):
            return None
        call = self.calls[-1]
        if call.module in self.inventory.layers and self.inventory.layers[call.module].is_standard:
            call.products += 1
            return Site(call.module, call.products - 1)
        if (name := self._owner(weight)) is None:
            return None
        # Each expert of a stack gets a scale of its own, and so does a decoder that is tied.
        base = base_of_view(weight)
        whole = weight if base is None else base
        offset = weight.storage_offset() - whole.storage_offset()
        return Site(name, (call.module, turned, whole.shape, weight.shape, offset))
