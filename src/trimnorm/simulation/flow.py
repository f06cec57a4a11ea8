"""Trace which layers read each channel that a norm or a linear map puts out.

Every such channel gets a number. A tensor that holds those channels gets a twin of the same shape,
with the number of each element's channel, or 0. Whatever rearranges the tensor rearranges its twin.
A channel can be rescaled if only layers read it, through steps that commute with a positive factor.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from trimnorm._torch import base_of_view, without_function_modes
from trimnorm.common.batches import named_tensors
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.products import Product, catch_products
from trimnorm.simulation.scales import finite_sizes

# Operations by name, since most exist as a function and as a method. First those that keep every
# element's channel and place:
_ELEMENTWISE = {
    *("contiguous", "clone", "detach", "to", "type", "type_as", "float", "half", "bfloat16"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "relu", "relu_", "leaky_relu"),
}
_RESHAPES = {"view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_REARRANGEMENTS = {
    *("permute", "transpose", "movedim", "t", "expand", "roll", "flip"),
    *("chunk", "split", "unbind", "narrow", "select", "__getitem__"),
}
_GATES = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}
_SHAPE_READERS = {"new_zeros", "new_ones", "new_empty", "new_full", "zeros_like", "ones_like"}


@dataclass
class Source:
    """A norm or a layer whose output channels can be rescaled through its parameters.

    Attributes:
        name: The module's.
        numbers: Those of its channels.
        parameters: Views with the channels first. Each comes with what the module adds to it,
            which is 1 for the gain of a norm that multiplies by 1 + weight.
    """

    name: str
    numbers: Tensor
    parameters: dict[Hashable, tuple[Tensor, int]] = field(default_factory=dict)


@dataclass
class Reader:
    """A layer's weight, and what its input channels hold.

    Attributes:
        name: The layer's.
        weight: A view of the parameter, as (groups, out / groups, in / groups, *kernel).
        numbers: The channel that each input channel holds, or 0.
        peaks: The largest |value| in each input channel.
    """

    name: str
    weight: Tensor
    numbers: Tensor
    peaks: Tensor


class ChannelFlow:
    """Run the model within `tracing()`, and hand its outputs to `pin`; then read the attributes.

    Attributes:
        sources: In the order of their first calls.
        readers: Every weight that a product used.
        pinned: The numbers of the channels that something else reads, so that they must stay.
        read_elsewhere: The weight matrices that any other operation read, such as an embedding.
    """

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.sources: dict[Hashable, Source] = {}
        self.readers: dict[Hashable, Reader] = {}
        self.pinned = {0}
        self.read_elsewhere: set[Tensor] = set()
        self._parameters = set(inventory.model.parameters())
        self._twins = WeakTensorKeyDictionary()
        self._next_number = 1

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with ExitStack() as stack:
            layers = {layer.module for layer in self.inventory.layers.values()}
            for name, module in self.inventory.model.named_modules():
                own = list(module.parameters(recurse=False))
                is_leaf = len(own) == len(list(module.parameters()))
                if is_leaf and module not in layers and len({p.numel() for p in own}) == 1:
                    hook = partial(self._after_gain, name)
                    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            stack.enter_context(catch_products(self.inventory, self._product, self._operation))
            yield

    def pin(self, value: object) -> None:
        """Note that the channels in these tensors must stay as they are."""
        for _, x in named_tensors(value):
            if x in self._twins:
                self.pinned.update(_compact(self._twins[x]).unique().tolist())

    def _product(self, product: Product) -> Tensor:
        x, weight, bias, dim = product.x, product.weight, product.bias, product.channel_dim
        output = product.run(x, weight)
        if not x.numel():
            return output
        if parameter_of(weight) not in self._parameters:  # it is computed, as by weight norm
            self.pin(x)
            return output

        rows = _compact(self._twin(x).movedim(dim, -1))
        rows = rows.reshape(-1, rows.shape[-1]).expand(-1, x.shape[dim])
        peaks = finite_sizes(x).movedim(dim, 0).reshape(x.shape[dim], -1).amax(1).float().cpu()
        grouped = weight.unflatten(0, (x.shape[dim] // weight.shape[1], -1))
        name = product.site.layer
        reader = self.readers.setdefault(_place(weight), Reader(name, grouped, rows[0], peaks))
        reader.peaks = reader.peaks.maximum(peaks)
        mixed = (rows != reader.numbers).any(0)  # these input channels hold now this, now that
        self.pinned.update(rows[:, mixed].unique().tolist(), reader.numbers[mixed].tolist())

        source = self._source(_place(weight), name, output, dim)
        source.parameters[_place(weight)] = weight, 0
        if bias is not None and parameter_of(bias) in self._parameters and bias.dim() == 1:
            source.parameters[_place(bias)] = bias, 0
        elif bias is not None:
            self.pin(output)
        return output

    def _after_gain(
        self, name: str, module: nn.Module, args: tuple, kwargs: dict, output: object
    ) -> None:
        """Try whether scaling the module's parameters scales its output's channels, as a norm's."""
        parameters = list(module.parameters())
        originals = [parameter.data for parameter in parameters]
        with without_function_modes():
            if not (isinstance(output, Tensor) and output.is_floating_point()):
                return
            factors = 2.0 ** (1 + torch.arange(originals[0].numel(), device=output.device) % 3)
            dims = [
                dim for dim in range(-1, -output.dim(), -1) if output.shape[dim] == len(factors)
            ]
            allowed = 1e-4 if min(output.itemsize, originals[0].itemsize) >= 4 else 0.02
            for offset in (0, 1) if dims else ():
                offsets = [offset] + [0] * (len(parameters) - 1)
                try:
                    for parameter, old, added in zip(parameters, originals, offsets, strict=True):
                        parameter.data = (old + added) * factors.to(old).view_as(old) - added
                    scaled = module.forward(*args, **kwargs)
                finally:
                    for parameter, old in zip(parameters, originals, strict=True):
                        parameter.data = old
                for dim in dims:
                    error = scaled / factors.view(-1, *[1] * (-1 - dim)) - output
                    if error.norm() <= allowed * output.float().norm():
                        source = self._source(module, name, output, dim)
                        for parameter, added in zip(parameters, offsets, strict=True):
                            source.parameters[_place(parameter)] = parameter.view(-1), added
                        return
            if module in self.sources:
                self.pinned.update(self.sources[module].numbers.tolist())

    def _operation(self, func: Callable, args: tuple, kwargs: dict) -> object:
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        outputs = [x for _, x in named_tensors(result)]
        if not (outputs or name == "__setitem__") or name in _SHAPE_READERS:
            return result
        operands = [x for _, x in named_tensors((args, kwargs))]
        for x in operands:
            parameter = parameter_of(x)
            is_view = outputs and parameter_of(outputs[0]) is parameter
            if parameter in self._parameters and parameter.dim() > 1 and not is_view:
                self.read_elsewhere.add(parameter)
        traced = [x for x in operands if x in self._twins]
        if not traced:
            return result

        first, twins = self._twin(operands[0]), None
        if name in _ELEMENTWISE:
            twins = [first]
        elif name in _RESHAPES and outputs[0].dtype == operands[0].dtype:
            twins = [first.reshape(outputs[0].shape)]
        elif name in _REARRANGEMENTS and args and len(operands) == 1:
            twins = [x for _, x in named_tensors(func(first, *args[1:], **kwargs))]
        elif name in ("cat", "concat") and args and "out" not in kwargs:
            twins = [func([self._twin(x) for x in args[0]], *args[1:], **kwargs)]
        elif name in _GATES:  # one factor carries the scale, and the other must not change
            self.pin(traced[:-1])
            twins = [self._twins[traced[-1]].expand(outputs[0].shape)]
        elif ("pool" in name or name in ("interpolate", "pad")) and len(outputs) == 1:
            planes = _compact(first)
            if set(planes.shape[2:]) == {1} and outputs[0].shape[:2] == first.shape[:2]:
                twins = [planes.expand(outputs[0].shape)]
        if twins is None:
            self.pin(traced)
        else:
            for output, twin in zip(outputs, twins, strict=True):
                self._twins[output] = twin
        return result

    def _source(self, key: Hashable, name: str, output: Tensor, dim: int) -> Source:
        """Number the output's channels, as at this source's earlier calls."""
        if key not in self.sources:
            start, self._next_number = self._next_number, self._next_number + output.shape[dim]
            numbers = torch.arange(start, self._next_number, dtype=torch.int32, device="cpu")
            self.sources[key] = Source(name, numbers)
        source = self.sources[key]
        self.pin(output)  # it may still hold its input's channels, as after a plain gain
        self._twins[output] = source.numbers.view(-1, *[1] * (-1 - dim)).expand(output.shape)
        return source

    def _twin(self, x: Tensor) -> Tensor:
        if x in self._twins:
            return self._twins[x]
        return torch.zeros((), dtype=torch.int32, device="cpu").expand(x.shape)


def parameter_of(view: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    base = None if isinstance(view, nn.Parameter) else base_of_view(view)
    return view if base is None else base


def _place(view: Tensor) -> Hashable:
    """The same for all views of the same elements in the same order."""
    return id(parameter_of(view)), view.storage_offset(), view.shape, view.stride()


def _compact(twin: Tensor) -> Tensor:
    """Keep one index of each dimension along which the twin was only expanded."""
    return twin[tuple(slice(None if stride else 1) for stride in twin.stride())]
