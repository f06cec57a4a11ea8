"""Run a model on batches, to learn the ranges of its layers' inputs and what cannot be rounded."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from trimnorm.common.batches import Forward, named_tensors, run_batches, state_kept
from trimnorm.common.layer_patterns import is_conv1d
from trimnorm.common.words import listed
from trimnorm.errors import UserError
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.products import Product, Site, catch_products
from trimnorm.simulation.recipes import Recipe
from trimnorm.simulation.record import WeightSample
from trimnorm.simulation.scales import Histogram

_MOST_NAMED = 40
_SAMPLED_VALUES = 8
_LOOKUPS = F.embedding, F.embedding_bag
# Operations in which a matrix may meet an input without multiplying it, as learnt positions do.
_NO_PRODUCTS = {
    *("add", "add_", "__add__", "__radd__", "__iadd__", "sub", "sub_", "__sub__", "__rsub__"),
    *("cat", "concat", "stack", "where", "masked_fill", "__setitem__", "copy_", "layer_norm"),
    *("rms_norm", "scaled_dot_product_attention"),
}
# Operations whose result is drawn from their first argument alone.
_SELECTIONS = {"__getitem__", "index_select", "gather", "to", "type_as", "expand_as", "view_as"}


@dataclass
class Calibration:
    """What `calibrate` learnt.

    Attributes:
        layers: Those to round, in the model's order.
        ranges: For each calibrated input, the values that map to the format's two ends.
        peaks: The largest |value| of each such input.
        samples: A few values of each product's weight, in the order of their first calls.
        output_sizes: The (channels, values) of the products' outputs, the latest one last.
        input_widths: The channels of their inputs.
        refused: Linear layers that the recipe's runtime cannot quantise.
        unrounded: All that stays in full precision although the user did not skip it.
        warning: Sentences that name those, or "".
    """

    layers: list[str]
    ranges: dict[Site, tuple[float, float]]
    peaks: dict[Site, float]
    samples: dict[Site, WeightSample]
    output_sizes: list[tuple[int, int]]
    input_widths: set[int]
    refused: list[str]
    unrounded: list[str]
    warning: str


def calibrate(
    inventory: Inventory,
    recipe: Recipe,
    skipped: list[str],
    batches: Iterable[object],
    forward: Forward | None,
) -> Calibration:
    """Run the model in eval mode on each batch, and leave it as it was."""
    histograms: dict[Site, Histogram] = defaultdict(Histogram)
    samples: dict[Site, WeightSample] = {}
    output_sizes: dict[tuple[int, int], None] = {}
    input_widths: set[int] = set()
    inputs, layers = recipe.activations, inventory.layers

    def visit(product: Product) -> Tensor:
        if product.site not in samples:
            samples[product.site] = _sample(product.weight)
        if inputs and inputs.is_calibrated and product.site.layer not in skipped:
            histograms[product.site].add(product.x)
        for operand in product.x, product.weight:
            uses.touched |= uses.sources.get(operand, set())
        output = product.run(product.x, product.weight)
        input_widths.add(product.x.shape[product.channel_dim])
        size = len(product.weight), output.numel()
        output_sizes[size] = output_sizes.pop(size, None)
        return output

    with state_kept(inventory.model):
        uses = _WeightUses(inventory)
        with catch_products(inventory, visit, uses.follow):
            run_batches(inventory.model, batches, forward)

    caught = {site.layer for site in samples}
    scripted = {n for n in layers if isinstance(layers[n].module, torch.jit.ScriptModule)}
    uncaught = [name for name in layers if name in uses.multiplied | scripted]
    unused = [
        name
        for name, layer in layers.items()
        if name not in caught | uses.touched | scripted
        and not isinstance(layer.module, nn.Embedding | nn.EmbeddingBag)
    ]
    roundable = [name for name in layers if name in caught or name in unused]
    if not caught and not any(layers[name].is_standard for name in unused):
        raise UserError(
            f"{type(inventory.model).__name__} has no linear or convolution layer to round; if it "
            "is scripted, exported or quantised, pass the model that it was made from"
        )
    refused, multiples = [], recipe.linear_multiples
    sizes = f" whose (out, in) sizes are multiples of {multiples}" * (multiples != (1, 1))
    if multiples:
        for name in roundable:
            shape = layers[name].linear_shape
            if shape is None or shape[0] % multiples[0] or shape[1] % multiples[1]:
                refused.append(name)
        if refused == roundable:
            raise UserError(
                f"{recipe.name} quantises only linear layers{sizes}, and "
                f'{type(inventory.model).__name__} has none; try like="onnxruntime-int8"'
            )
    rounded = [name for name in roundable if name not in refused and name not in skipped]
    uncaught, unused, refused = (
        [name for name in names if name not in skipped] for names in (uncaught, unused, refused)
    )
    unused = [name for name in unused if name not in refused]

    def named(names: list[str]) -> str:
        described = [f"{name or 'the model'} ({layers[name].kind})" for name in names]
        return listed(described, _MOST_NAMED)

    notes = []
    if uncaught:
        notes.append(
            f"The weights of {named(uncaught)} are not rounded where an operation such as einsum "
            "or an LSTM multiplies by them."
        )
    if refused:
        notes.append(
            f"{recipe.name} quantises only linear layers{sizes}, so the weights of "
            f"{named(refused)} are not rounded."
        )
    if unused:
        notes.append(
            f"Calibration never called {named(unused)}: if that is called later, each of its "
            "inputs is scaled by its own range."
        )
    if notes:
        notes.append("Add them to skip= to silence this.")
    if multiples and any(is_conv1d(layers[name].module) for name in rounded):
        notes.append(
            "Hugging Face's Conv1D layers are rounded as linear ones, but torchao passes them "
            "over: call trimnorm.simulation.conv1d_to_linear(model) first."
        )
    return Calibration(
        layers=rounded,
        ranges={
            site: histogram.range_for(inputs)
            for site, histogram in histograms.items()
            if inputs and histogram.peak
        },
        peaks={site: histogram.peak for site, histogram in histograms.items()},
        samples=samples,
        output_sizes=list(output_sizes),
        input_widths=input_widths,
        refused=[
            name
            for name in refused
            if isinstance(layers[name].module, nn.Linear) or layers[name].linear_shape
        ],
        unrounded=list(dict.fromkeys([*uncaught, *refused, *unused])),
        warning=" ".join(notes),
    )


class _WeightUses:
    """Follows weights through the operations that are not rounded, until they meet an input."""

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.touched: set[str] = set()  # layers whose weights any such operation read
        self.multiplied: set[str] = set()  # those for which it was a product
        # For each tensor that is made of parameters and buffers alone: the layers that went in.
        self.sources = WeakTensorKeyDictionary()
        for tensor in itertools.chain(inventory.model.parameters(), inventory.model.buffers()):
            self.sources[tensor] = (
                {inventory.owners[tensor]} if tensor in inventory.owners else set()
            )

    def follow(self, func: Callable, args: tuple, kwargs: dict) -> object:
        result = func(*args, **kwargs)
        outputs = [tensor for _, tensor in named_tensors(result)]
        if not outputs:
            return result
        name = getattr(func, "__name__", "")
        operands = [
            x for _, x in named_tensors(args[:1] if name in _SELECTIONS else (args, kwargs))
        ]
        known = [self._sources(x) for x in operands]
        weights = set().union(*filter(None, known))
        self.touched |= weights
        # A lone number may scale a weight, but anything larger that is not known is an input.
        meets_input = any(k is None and x.numel() > 1 for k, x in zip(known, operands, strict=True))
        if meets_input and name not in _NO_PRODUCTS and func not in _LOOKUPS:
            self.multiplied |= weights
        is_constant = not meets_input and func not in _LOOKUPS and any(k is not None for k in known)
        for output in outputs:
            if is_constant:
                self.sources[output] = weights
            else:
                self.sources.pop(output, None)  # it may have been changed in place
        return result

    def _sources(self, x: Tensor) -> set[str] | None:
        if x not in self.sources and isinstance(x, nn.Parameter):
            # An offloaded module gets new parameters at each call.
            path = next((n for n, p in self.inventory.model.named_parameters() if p is x), "")
            names = [path, path.rpartition(".")[0]] if x.dim() > 1 and path else []
            self.sources[x] = set([name for name in names if name in self.inventory.layers][:1])
        return self.sources.get(x)


def _sample(weight: Tensor) -> WeightSample:
    """The largest values of the weight's largest row, by which to find it in an exported file."""
    rows = weight.detach().flatten(1)
    row = int(torch.linalg.vector_norm(rows, torch.inf, 1).argmax())
    values = rows[row].float().nan_to_num()
    columns = values.abs().topk(min(_SAMPLED_VALUES, len(values))).indices
    return {
        "row": row,
        "length": len(values),
        "columns": columns.tolist(),
        "values": values[columns].tolist(),
    }
