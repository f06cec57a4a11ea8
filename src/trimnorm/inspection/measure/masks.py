"""Which positions of a tensor are padding, going by the attention masks that the model is given."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from trimnorm.common import hooks

# Hugging Face's masks mark the real tokens, and torch's the padding.
_MASK, _DECODER_MASK = "attention_mask", "decoder_attention_mask"
_PADDING, _DECODER_PADDING = "src_key_padding_mask", "tgt_key_padding_mask"
MASK_NAMES = _MASK, _DECODER_MASK, _PADDING, _DECODER_PADDING
_MEMORY, _IMAGES = "encoder_hidden_states", "pixel_values"
_IGNORED_LABEL = -100


class Mask(NamedTuple):
    real: Tensor  # (N, S): False at the padding
    sequence_first: bool = False  # where the shape cannot tell


Masks = Mapping[torch.Size, Mask]  # those that hold at some point of a forward pass


class Padded(NamedTuple):
    """A view of a tensor with one row for each input, and the mask that runs along it."""

    x: Tensor
    real: Tensor  # (N, S), on its device
    tokens: int  # this and the next are dimensions
    channels: int

    def filled(self, value: float) -> Tensor:
        """A copy with `value` at the padding."""
        shape = [1] * self.x.dim()
        shape[0], shape[self.tokens] = self.real.shape
        return torch.where(self.real.reshape(shape), self.x, value)


def padded(x: Tensor, channels: int, masks: Masks) -> Padded | None:
    """None if no mask fits `x`, whose channels lie along dimension `channels`."""
    for (rows, length), mask in masks.items():
        view, tokens, along = x, None, channels
        if x.dim() == 2 and len(x) == rows * length:  # flattened tokens
            view, tokens, along = x.unflatten(0, (rows, length)), 1, 2
        elif x.dim() == 3 and channels == 1:
            tokens = 2 if (len(x), x.shape[2]) == (rows, length) else None
        elif x.dim() == 3:
            if x.shape[:2] == (length, rows) and (rows != length or mask.sequence_first):
                view = x.transpose(0, 1)
            tokens = 1 if view.shape[:2] == (rows, length) else None
        elif x.dim() == 4 and channels == 3 and len(x) == rows:  # heads before or after the tokens
            tokens = next((dim for dim in (1, 2) if x.shape[dim] == length), None)
        if tokens is not None:
            return Padded(view, mask.real.to(x.device, non_blocking=x.is_cuda), tokens, along)
    return None


def padded_inputs(inputs: Any, masks: Masks) -> Padded | None:
    """The model's own inputs, which may be sequences of plain numbers."""
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point() or inputs.dim() > 3:
        return None
    x = inputs[..., None] if inputs.dim() == 2 else inputs
    found = padded(x, 2, masks) or padded(x, 1, masks)
    return found if found and found.x is x else None


def blanked(x: Tensor, channels: int, masks: Masks) -> Tensor:
    """With zeros at the padding, for a maximum."""
    found = padded(x, channels, masks)
    return x if found is None else found.filled(0)


class MaskTracker:
    """Follows a forward pass, since a model may have several masks, and parts that have none.

    A mask holds from the outermost module that gets it until the next, so also in a head that
    follows. Those within may add masks of other lengths. A decoder starts afresh with its own.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
        self._sequence_first = any(not attention.batch_first for attention in attentions)
        self.start_batch(None)

    def start_batch(self, batch: Any) -> None:
        """The batch's own mask holds even if the model is not given it."""
        self._depth = 0
        self._set_aside: dict[int, Masks] = {}  # by the depth of a module that takes images
        self._restart(batch if isinstance(batch, Mapping) else {})
        self.of_inputs = self._masks  # the first that this batch has had

    def of(self, *tensors: Any) -> Masks:
        """The masks that hold now, for a tensor and for the one that its layer made it from."""
        from_encoder = self._memory is not None and any(x is self._memory for x in tensors)
        return self._memory_masks if from_encoder else self._masks

    def follow(self, stack: ExitStack) -> None:
        """Call it first, so that other hooks find the masks up to date."""
        for module in self._model.modules():
            names = _parameters(module)
            if {*MASK_NAMES, _MEMORY, _IMAGES}.intersection(names):
                hooks.before(stack, module, partial(self._enter, names))
                hooks.after(stack, module, self._leave)

    def _restart(self, arguments: Mapping[str, Any]) -> None:
        self._masks = self._keyed(_own_mask(arguments))
        self._decoder_masks = self._keyed(_decoder_mask(arguments))
        self._memory: Tensor | None = None
        self._memory_masks: Masks = {}
        self._opened_at: int | None = None

    def _keyed(self, real: Tensor | None) -> Masks:
        return {} if real is None else {real.shape: Mask(real, self._sequence_first)}

    def _enter(self, names: list[str], args: tuple, kwargs: dict) -> None:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        own = self._keyed(_own_mask(arguments))
        memory = arguments.get("memory" if _DECODER_PADDING in names else _MEMORY)
        self._depth += 1
        if isinstance(memory, Tensor) and self._memory is None:  # a decoder begins
            given = self._keyed(_real(arguments.get("encoder_attention_mask")))
            self._memory, self._memory_masks = memory, given or self._masks
            self._masks = own or self._keyed(_decoder_mask(arguments)) or self._decoder_masks
            self._opened_at = self._opened_at or self._depth
        elif own and self._opened_at is None:
            self._restart(arguments)
            self._opened_at, self.of_inputs = self._depth, self.of_inputs or own
        elif own:
            self._masks = {**own, **self._masks}
        elif torch.is_tensor(arguments.get(_IMAGES)):  # its patches may number as the tokens do
            self._set_aside[self._depth], self._masks = self._masks, {}

    def _leave(self, args: tuple, output: Any) -> None:
        if self._depth in self._set_aside:
            self._masks = self._set_aside.pop(self._depth)
        if self._opened_at == self._depth:
            self._opened_at = None
        self._depth -= 1


def _parameters(module: nn.Module) -> list[str]:
    try:
        scripted = isinstance(module, torch.jit.ScriptModule)
        return [] if scripted else list(inspect.signature(module.forward).parameters)
    except ValueError:  # a built-in function has no signature
        return []


def _is_table(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dim() == 2 and value.numel() > 0


def _own_mask(arguments: Mapping[str, Any]) -> Tensor | None:
    padding = arguments.get(_PADDING)
    return padding == 0 if _is_table(padding) else _real(arguments.get(_MASK))


def _decoder_mask(arguments: Mapping[str, Any]) -> Tensor | None:
    if _is_table(padding := arguments.get(_DECODER_PADDING)):
        return padding == 0
    if (real := _real(arguments.get(_DECODER_MASK))) is not None:
        return real
    if _is_table(labels := arguments.get("labels")):  # collators give no mask, but pad these
        return (labels != _IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
    return None


def _real(mask: Any) -> Tensor | None:
    """From ones and zeros, or from the zeros and −infs that are added to the scores."""
    if not _is_table(mask):
        return None
    values = mask.detach().float()
    return values >= values.amax().clamp(max=1)
