"""Take a batch apart, move it to a model's device, and run the model on it."""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from trimnorm._torch import buffer_slots, compiler_is_loaded, tree_map_only
from trimnorm.common import hooks
from trimnorm.common.state import in_mode, random_state_kept
from trimnorm.errors import UserError

Forward = Callable[[Any, Any], object]  # a user's `forward(model, batch)`

T = TypeVar("T")


class Batch(NamedTuple):
    """The parts of a batch, or of one sample. A part that is absent is None.

    Attributes:
        inputs: a tensor, a dict of tensors, or a list such as a detector's images.
        targets: the labels, or whatever else the loss compares the outputs with.
        ids: a name for each sample.
    """

    inputs: Any
    targets: Any = None
    ids: Any = None

    @property
    def size(self) -> int:
        """The number of samples, or 0 if the inputs hold no tensor with rows."""
        rows = next((len(x) for _, x in named_tensors(self.inputs) if x.ndim), 0)
        if not isinstance(self.inputs, tuple | list):
            return rows
        # A list holds either the samples, as a detector's does, or tensors with a row for each.
        counts = {len(x) for _, x in named_tensors(self.targets) if x.ndim}
        if isinstance(self.targets, tuple | list) and self.targets:
            columns = all(isinstance(x, Tensor) for x in self.targets) and counts == {rows}
            counts = counts if columns else {len(self.targets)}
        elif self.targets is None and self.ids is not None:
            counts = {len(self.ids)}
        return rows if rows in counts else len(self.inputs)


def split_batch(batch: object) -> Batch:
    """Take apart what a loader or a Dataset yields.

    Args:
        batch: the inputs alone, or a tuple or list of (inputs, targets, ids), of which only the
            first is needed. Where a dict stands alone, its "labels" are the targets.

    Returns:
        The parts, not copied. Inputs that are a mapping, such as a tokenizer's, become a dict.
    """
    inputs, *rest = batch if isinstance(batch, tuple | list) and batch else [batch]
    if isinstance(inputs, Mapping):
        return Batch(dict(inputs), *(rest[:2] or [inputs.get("labels")]))
    return Batch(inputs, *rest[:2])


def named_tensors(value: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in tuples, lists, mappings and dataclasses, with its path: "[0].boxes"."""
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(item, f"{path}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from named_tensors(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from named_tensors(getattr(value, field.name, None), f"{path}.{field.name}")


def map_tensors(function: Callable[[Tensor], object], value: T) -> T:
    """Return a copy of a nested value, with `function(tensor)` in place of each tensor."""

    def mapped(leaf: Tensor | MutableMapping) -> object:
        if isinstance(leaf, Tensor):
            return function(leaf)
        clone = copy.copy(leaf)  # a mapping that torch does not know, such as a tokenizer's
        clone.update(map_tensors(function, dict(leaf)))
        return clone

    return tree_map_only((Tensor, MutableMapping), mapped, value)


def model_device(model: nn.Module) -> torch.device | None:
    """Return the device for the model's inputs, or None if they should stay where they are.

    Offloaded weights lie on the meta device, and their layer's hook moves the inputs itself.
    """
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), None)


def call_model(model: nn.Module, batch: object, forward: Forward | None = None) -> object:
    """Run the model on one batch, in the mode that it is in.

    Args:
        batch: as `split_batch` takes it. Its inputs are moved to the model's device. A dict is
            passed as keyword arguments; a tensor or a list of them as the one argument.
        forward: called as `forward(model, batch)` instead, with the batch untouched.

    Returns:
        The model's output.
    """
    if forward is not None:
        return forward(model, batch)
    inputs = split_batch(batch).inputs
    if (device := model_device(model)) is not None:
        inputs = map_tensors(lambda tensor: tensor.to(device), inputs)
    if isinstance(inputs, Tensor):
        return model(inputs)

    args, kwargs = ((), inputs) if isinstance(inputs, dict) else ((inputs,), {})
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
        mismatch = ""
    except TypeError as error:
        mismatch = f" whose {'items' if args else 'keys'} do not suit the model ({error})"
    listed = isinstance(inputs, tuple | list) and any(named_tensors(inputs))
    if mismatch or not (kwargs or listed):
        raise UserError(
            "a batch must be a tensor, a dict of the model's arguments, or a tuple that starts "
            f"with either, got {type(inputs).__name__}{mismatch}; for other batches pass "
            "forward=lambda model, batch: ..."
        )
    try:
        return model(*args, **kwargs)
    except ValueError as error:
        decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if decodes and not {"labels", "decoder_input_ids", "decoder_inputs_embeds"} & set(kwargs):
            raise UserError(
                f"{type(model).__name__} has a decoder, and the batch has no input for it; add "
                '"labels" (the tokens of the target text) or "decoder_input_ids" to each batch'
            ) from error
        raise


def check_batches(batches: object) -> None:
    """Refuse one batch, or anything else that is given in place of an iterable of batches."""
    if isinstance(batches, Tensor):
        raise UserError(
            f"batches must be an iterable of batches, got one tensor of shape "
            f"{tuple(batches.shape)}; pass [x], or x.split(batch_size)"
        )
    if isinstance(batches, Mapping):
        raise UserError("batches must be an iterable of batches, got one dict; pass [batches]")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise UserError(
            f"batches must be an iterable such as a DataLoader, got {type(batches).__name__}"
        )


@contextmanager
def evaluating(model: nn.Module, *, train: bool = False) -> Iterator[None]:
    """Run eagerly and without gradients, in eval or train mode; then restore each module's mode."""
    with ExitStack() as stack, in_mode(model, train=train), torch.no_grad():
        if compiler_is_loaded():  # compiled code would not run hooks that were added since
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def run_batches(
    model: nn.Module,
    batches: Iterable[object],
    forward: Forward | None = None,
    *,
    train: bool = False,
) -> int:
    """Run the model on each batch without gradients, for the sake of the hooks that watch it.

    Args:
        batches: each as `call_model` takes it. There must be at least one.
        forward: called as `forward(model, batch)`, for batches of any other kind.
        train: run in train mode, in which norms update their statistics unless under `state_kept`.

    Returns:
        The number of batches.
    """
    check_batches(batches)
    count = 0
    with evaluating(model, train=train):
        for batch in batches:
            call_model(model, batch, forward)
            count += 1
    if not count:
        raise UserError("batches is empty; pass at least one batch (a generator runs only once)")
    return count


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Let the model run on copies of its buffers, and afterwards restore them and the random state.

    A layer that keeps state outside its buffers defines `scratch_attributes()`, which returns
    stand-ins for those attributes by name.
    """
    with ExitStack() as stack, random_state_kept({p.device for p in model.parameters()}):
        copies: dict[int, Tensor] = {}

        def copy_buffers(module: nn.Module, *call: object) -> None:
            buffers, attributes = buffer_slots(module), dict(vars(module))
            for name, buffer in list(buffers.items()):
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    buffers[name] = copies.setdefault(id(buffer), buffer.detach().clone())
                    stack.callback(restore, module, name, buffer, attributes)

        def restore(module: nn.Module, name: str, buffer: Tensor, attributes: dict) -> None:
            # A module that replaces a buffer, as a rotary cache does, notes its length beside it.
            if buffer_slots(module).get(name) is not copies[id(buffer)]:
                vars(module).update(attributes)
            buffer_slots(module)[name] = buffer

        for module in model.modules():
            copy_buffers(module)
            if any(map(nn.parameter.is_lazy, module.buffers(recurse=False))):
                # The layer's own hook has made them by then.
                hooks.before(stack, module, partial(copy_buffers, module), once=True)
            # Asked of the class, since a wrapper such as torch.compile's forwards attributes.
            if scratch := getattr(type(module), "scratch_attributes", None):
                for name, stand_in in scratch(module).items():
                    stack.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, stand_in)
        yield
