"""`smooth`: move the outliers of layers' inputs into their weights, and keep the function."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from trimnorm.common.batches import Forward, check_batches, evaluating, state_kept
from trimnorm.errors import UserError
from trimnorm.simulation.flow import ChannelFlow, Reader, Source, parameter_of
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.outputs import OutputChange, keep_first, model_outputs

_MOST_CHANGE = 1e-3  # of the outputs, as `sensitivity` measures it
# A channel that was nearly silent in calibration may not stay so. It is raised only until its
# weights are this share of the usual ones.
_LEAST_WEIGHT = 0.25
# A few images show too few of the features' peaks: with all channels evened out, ResNet-18 clipped
# new images and tripled its error. So a convolution's channel must be this far out to be touched.
_LEAST_CONVOLUTION_FACTOR = 10


def smooth(
    model: nn.Module, batches: Iterable[object], forward: Forward | None = None
) -> nn.Module:
    """Even out the channels of the layers' inputs, so that the model survives 8 bits.

    A few huge channels waste a format's range. Each channel of a norm's gain and bias is divided
    by √(largest |input| / largest |weight|), and the weights that read it are multiplied by the
    same. So are the channels between two linear maps or convolutions that only a gate or a ReLU
    separates. A convolution's channel changes only if it is tenfold out of line. The method is that
    of SmoothQuant (Xiao et al., 2023).

    The pairs are found by running the model. A channel that anything else reads, such as a residual
    sum or an output, is left alone, and a change is kept only if the outputs on the first four
    batches stay as they were. Hidden states between a pair do change, and so does the effect of
    code that reads them only in training, such as added noise.

    The model remains an ordinary one, with the same keys. A Hugging Face head that is tied to the
    embedding gets a weight of its own, and `config.tie_word_embeddings` becomes False.

    Args:
        model: The model to change, in place.
        batches: The data to calibrate on, read once in eval mode, as for `simulate`.
        forward: Called as `forward(model, batch)`, for batches of any other kind.

    Returns:
        The same model.

    Examples:
        >>> trimnorm.smooth(model, batches)
        >>> quantize_(model, Int8DynamicActivationInt8WeightConfig())
    """
    inventory = Inventory(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError(
            "smooth changes the weights, but some are offloaded or on the meta device; "
            "load the whole model first, for example on the CPU"
        )
    with ExitStack() as undo:
        smoothed, tied = smooth_until_undone(inventory, batches, forward, undo)
        undo.pop_all()
    if tied:
        warnings.warn(
            f"smooth left out {tied}, whose weight is tied to an embedding, since a model that is "
            "built anew would tie it again and load wrongly. To smooth it too, give it a weight of "
            "its own in the model's definition.",
            stacklevel=2,
        )
    elif not smoothed:
        warnings.warn(
            "smooth changed nothing: it found no uneven channels that only layers read. "
            "trimnorm.sensitivity names the layers to keep in full precision instead.",
            stacklevel=2,
        )
    return model


def smooth_until_undone(
    inventory: Inventory, batches: Iterable[object], forward: Forward | None, undo: ExitStack
) -> tuple[set[str], str]:
    """Smooth the model, and put on `undo` what restores it exactly.

    Returns:
        The layers whose inputs were evened out, and any that was left out only for a tied weight.
    """
    check_batches(batches)
    model, flow, first = inventory.model, ChannelFlow(inventory), list[object]()
    with state_kept(model), evaluating(model), flow.tracing():
        for batch in keep_first(batches, first):
            flow.pin(model_outputs(model, batch, forward))
    if not first:
        raise UserError("batches is empty; pass at least one batch (a generator runs only once)")

    embedding = _untieable_embedding(model)
    folds, tied = _find_folds(flow, embedding)
    if not folds:
        return set(), tied
    change, smoothed = OutputChange(first, forward), set[str]()

    def outputs_stay() -> bool:
        torch.clear_autocast_cache()
        with state_kept(model), evaluating(model):
            return change(model) <= _MOST_CHANGE

    def try_folds(folds: list[tuple[Source, list[Reader]]]) -> None:
        with ExitStack() as attempt:
            views = [reader.weight for _, readers in folds for reader in readers]
            views += [view for source, _ in folds for view, _ in source.parameters.values()]
            parameters = set(map(parameter_of, views))
            if embedding is not None and embedding.weight in parameters:
                _untie(model, embedding, attempt)
            for parameter in parameters:
                attempt.callback(parameter.data.copy_, parameter.detach().to("cpu", copy=True))
            changed = [readers for source, readers in folds if _fold(source, readers, flow.pinned)]
            if not changed:
                return
            if outputs_stay():
                smoothed.update(reader.name for readers in changed for reader in readers)
                undo.push(attempt.pop_all())
                return
        if len(folds) > 1:
            try_folds(folds[: len(folds) // 2])
            try_folds(folds[len(folds) // 2 :])

    undo.callback(torch.clear_autocast_cache)
    outputs_stay()  # the first call is the reference
    try_folds(folds[::-1])  # a layer's rows first, so that its columns are judged as they end up
    torch.clear_autocast_cache()
    return smoothed, tied


def _find_folds(
    flow: ChannelFlow, embedding: nn.Embedding | None
) -> tuple[list[tuple[Source, list[Reader]]], str]:
    """Pair each source with the readers of its free channels, and pin all that is not safe."""
    model, readers = flow.inventory.model, list(flow.readers.values())
    covered = Counter[Tensor]()
    for reader in readers:
        covered[parameter_of(reader.weight)] += reader.weight.numel()
    # A weight must be used whole, and by products alone: an expert that never ran would be missed.
    editable = {weight for weight, count in covered.items() if count == weight.numel()}
    editable -= flow.read_elsewhere - ({embedding.weight} if embedding else set())
    embedded = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}

    tied, read_by = "", defaultdict(list)
    for reader in readers:
        free = set(reader.numbers.tolist()) - flow.pinned
        if parameter_of(reader.weight) not in editable:
            flow.pinned |= free
            tied = reader.name if free and parameter_of(reader.weight) in embedded else tied
        for number in free:
            read_by[number].append(reader)
    unused = [
        (name, weight.shape)
        for name, weight in model.named_parameters()
        if weight.dim() > 1 and weight not in covered and weight not in flow.read_elsewhere
    ]

    folds = []
    for source in flow.sources.values():
        free = set(source.numbers.tolist()) - flow.pinned
        own = list({id(each): each for number in free for each in read_by[number]}.values())
        weights = {parameter_of(view) for view, _ in source.parameters.values() if view.dim() > 1}
        # A layer nearby that calibration never called may read the same channels on other data.
        scope, widths = source.name, {len(reader.numbers) for reader in own}
        while not all(reader.name.startswith(scope) for reader in own) or scope[-1:] not in ".":
            scope = scope[:-1]
        doubtful = any(name.startswith(scope) and widths & set(shape) for name, shape in unused)
        if own and weights <= editable and not doubtful:
            folds.append((source, own))
    return folds, tied


@torch.no_grad()
def _fold(source: Source, readers: list[Reader], pinned: set[int]) -> bool:
    """Divide the source's free channels, multiply their readers' columns, and say if any was."""
    count, start = len(source.numbers), int(source.numbers[0])
    # One more slot takes the readers' channels that come from elsewhere.
    inputs, weights = torch.zeros(2, count + 1, device="cpu")
    slots = []
    for reader in readers:
        slot = reader.numbers.long() - start
        slots.append(slot.where((slot >= 0) & (slot < count), count))
        columns = reader.weight.abs().amax(1).flatten(0, 1).reshape(len(slot), -1).amax(1)
        inputs.scatter_reduce_(0, slots[-1], reader.peaks, "amax")
        weights.scatter_reduce_(0, slots[-1], columns.float().cpu(), "amax")
    free = [number not in pinned for number in source.numbers.tolist()]
    free = torch.tensor([*free, False], device="cpu") & (inputs > 0)
    usual = weights[free & (weights > 0)].median()
    if not usual.isfinite():
        return False
    weights = weights.clamp(min=usual * 1e-6)
    factors = (inputs / weights).sqrt()
    factors = factors / factors[free].median()  # what all channels share would change nothing
    factors = factors.maximum((_LEAST_WEIGHT * usual / weights).clamp(max=1))
    if any(reader.weight.dim() > 3 for reader in readers):
        free &= factors.maximum(1 / factors) >= _LEAST_CONVOLUTION_FACTOR
        if not free.any():
            return False
    views = [view for view, _ in source.parameters.values()] + [each.weight for each in readers]
    if any(view.itemsize < 4 for view in views):
        factors = factors.log2().round().exp2()  # exact even in 16 bits
    factors = factors.where(free, 1)

    for view, offset in source.parameters.values():
        divisors = factors[:count].to(view).view(-1, *[1] * (view.dim() - 1))
        view.data.copy_((view + offset) / divisors - offset)
    for reader, slot in zip(readers, slots, strict=True):
        shape = len(reader.weight), 1, -1, *[1] * (reader.weight.dim() - 3)
        reader.weight.data.mul_(factors[slot].to(reader.weight).view(shape))
    return True


def _untieable_embedding(model: nn.Module) -> nn.Embedding | None:
    """The embedding, if its tie to one other layer is all that a Hugging Face config asks for."""
    holders = defaultdict(list)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            holders[parameter].append(module)
    ties = [modules for modules in holders.values() if len(modules) > 1]
    if _tying_models(model) and [len(modules) for modules in ties] == [2]:
        embeddings = [module for module in ties[0] if isinstance(module, nn.Embedding)]
        return embeddings[0] if len(embeddings) == 1 else None
    return None


def _untie(model: nn.Module, embedding: nn.Embedding, undo: ExitStack) -> None:
    """Give the embedding a copy of its weight, and keep transformers from tying it again."""
    shared = embedding.weight
    undo.callback(setattr, embedding, "weight", shared)
    embedding.weight = nn.Parameter(shared.detach().clone(), shared.requires_grad)
    for module in _tying_models(model):
        undo.callback(setattr, module.config, "tie_word_embeddings", True)
        module.config.tie_word_embeddings = False  # type: ignore[union-attr]
        if ties := vars(module).get("all_tied_weights_keys"):  # cached since transformers 5
            undo.callback(ties.update, dict(ties))
            ties.clear()


def _tying_models(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if hasattr(module, "save_pretrained")
        and getattr(getattr(module, "config", None), "tie_word_embeddings", False)
    ]
