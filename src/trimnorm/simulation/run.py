"""`simulate`: calibrate, then round for as long as the block lasts."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from trimnorm.common.batches import Forward
from trimnorm.common.layer_patterns import Layers
from trimnorm.formats import Format
from trimnorm.simulation.calibration import calibrate
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.products import catch_products
from trimnorm.simulation.recipes import choose_recipe
from trimnorm.simulation.rounder import Rounder


@contextmanager
def simulate(
    model: nn.Module,
    batches: Iterable[object],
    activations: str | Format | None = "int8",
    weights: str | Format | None = "int8",
    *,
    like: str | None = None,
    scale: str = "best",
    skip: Layers = None,
    block_size: int | None = None,
    forward: Forward | None = None,
) -> Iterator[nn.Module]:
    """Within the block, the model's linear and convolution layers round their inputs and weights.

    That includes transposed convolutions, Hugging Face's `Conv1D`, any parameter that serves as the
    weight of `F.linear` or `x @ weight`, and the projections of `nn.MultiheadAttention`, which are
    called "NAME.in_proj" and "NAME.out_proj". Biases, sums, embeddings and all between the layers
    keep their precision. A warning names every other product with a weight, such as an `einsum`.

    Nothing is written to the model, and a copy of it is not rounded. It runs eagerly even if it is
    compiled. Gradients pass straight through, so you can fine-tune in the block: the weights'
    scales follow the weights, and an input's range widens once training has doubled it.

    Args:
        model: The model. It can be in one block at a time.
        batches: The data to calibrate on, read once in eval mode. Each batch is a tensor, a dict of
            the model's arguments, or a tuple that starts with either.
        activations: The format of the layers' inputs, or None to leave them alone. One of 16 bits
            or more is a plain cast, which can overflow; narrower ones are scaled, and saturate.
        weights: The same for the weights.
        like: A runtime's recipe, in place of the formats and scales. "torchao-int8" is torchao's
            `Int8DynamicActivationInt8WeightConfig()`, with a scale for each token. "torchao-int4"
            is its `IntxWeightOnlyConfig(torch.int4, PerGroup(32))`. "nvfp4" and "mxfp4" are its
            defaults for those formats, on both operands. These four round only linear layers, as
            `quantize_` does. "onnxruntime-int8" is static, with a zero point for each input.
        scale: How to set the one scale of a layer's input, and one for each output channel of its
            weight. "best" has the least squared error. "max" maps the largest |value| to the
            format's largest, which in int8 and int4 is torch's fake quantisation, bit for bit.
        skip: What to keep in full precision: patterns for names or types, such as
            `["fc", "*.downsample.0", "Conv2d"]`, or a function of (name, layer). A module stands
            for all in it. A pattern that matches nothing is an error.
        block_size: In place of `scale`, let this many input channels share a power of two, as in
            the MX formats' specification.
        forward: Called as `forward(model, batch)`, for batches of any other kind.

    Returns:
        A context manager that yields the model.

    Examples:
        >>> with trimnorm.simulate(model, batches, like="torchao-int8", skip="lm_head"):
        ...     print(evaluate(model))
    """
    recipe = choose_recipe(like, activations, weights, scale, block_size)
    inventory = Inventory(model)
    found = calibrate(inventory, recipe, inventory.matching(skip), batches, forward)
    if found.warning:
        warnings.warn(found.warning, stacklevel=3)
    with catch_products(inventory, Rounder(recipe, set(found.layers), found.ranges)):
        yield model
