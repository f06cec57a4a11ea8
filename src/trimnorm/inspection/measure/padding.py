"""Find the padding in a tensor, from the attention masks that the model is given."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trimnorm.common import hooks

# The arguments that hold masks. Hugging Face's mark the real tokens, and torch's the padding.
_ENCODER_MASKS = "src_key_padding_mask", "attention_mask"
_DECODER_MASKS = "tgt_key_padding_mask", "decoder_attention_mask"
MASK_NAMES = *_ENCODER_MASKS, *_DECODER_MASKS
_ENCODER_OUTPUT, _IMAGES = "encoder_hidden_states", "pixel_values"
_IGNORED_LABEL = -100


class Mask(NamedTuple):
    """Which tokens of a batch are real."""

    real: Tensor  # (N, S): False at the padding
    sequence_first: bool  # the model's layout, which decides where N equals S


Masks = Mapping[torch.Size, Mask]  # those that apply at some point of a forward pass, by shape


class Padded(NamedTuple):
    """A view of a tensor with one row for each input, and the mask that runs along it."""

    x: Tensor
    real: Tensor  # (N, S), on the tensor's device
    token_dim: int
    channel_dim: int

    def filled(self, value: float) -> Tensor:
        """Return a copy of the tensor with `value` at the padding."""
        shape = [1] * self.x.dim()
        shape[0], shape[self.token_dim] = self.real.shape
        return torch.where(self.real.reshape(shape), self.x, value)


def match_mask(x: Tensor, channel_dim: int, masks: Masks) -> Padded | None:
    """Pair a layer's tensor with the first mask whose shape fits its rows and tokens, if any."""
    for (rows, length), mask in masks.items():
        view, token_dim, view_channels = x, None, channel_dim
        if x.dim() == 2 and len(x) == rows * length:  # flattened tokens
            view, token_dim, view_channels = x.unflatten(0, (rows, length)), 1, 2
        elif x.dim() == 3 and channel_dim == 1:
            token_dim = 2 if (len(x), x.shape[2]) == (rows, length) else None
        elif x.dim() == 3:
            if x.shape[:2] == (length, rows) and (rows != length or mask.sequence_first):
                view = x.transpose(0, 1)
            token_dim = 1 if view.shape[:2] == (rows, length) else None
        elif x.dim() == 4 and channel_dim == 3 and len(x) == rows:  # split into heads
            token_dim = next((dim for dim in (1, 2) if x.shape[dim] == length), None)
        if token_dim is not None:
            real = mask.real.to(x.device, non_blocking=x.is_cuda)
            return Padded(view, real, token_dim, view_channels)
    return None


def match_input_mask(inputs: object, masks: Masks) -> Padded | None:
    """Pair the model's own inputs with a mask. They may be sequences of plain numbers, (N, S)."""
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point() or inputs.dim() > 3:
        return None
    x = inputs[..., None] if inputs.dim() == 2 else inputs
    found = match_mask(x, 2, masks) or match_mask(x, 1, masks)
    return found if found and found.x is x else None


def zero_padding(x: Tensor, channel_dim: int, masks: Masks) -> Tensor:
    """Return `x` with zeros at its padding, so that a maximum ignores it."""
    found = match_mask(x, channel_dim, masks)
    return x if found is None else found.filled(0)


class MaskTracker:
    """Knows which masks apply at each point of a forward pass.

    A mask applies from the outermost module that gets it until the next such module, and so also
    in a head that follows. Modules within may add masks of other lengths. A decoder has its own
    mask, but the encoder's output keeps the encoder's. A part that takes images has none.

    Attributes:
        input_masks: The first masks of the current batch, which belong to the model's inputs.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
        self._sequence_first = any(not attention.batch_first for attention in attentions)
        self.start_batch(None)

    def start_batch(self, inputs: object) -> None:
        """Forget the last batch. A mask in a dict of inputs applies even if no module gets it."""
        self._depth = 0  # of nested calls of hooked modules
        self._suspended: dict[int, Masks] = {}  # by the depth of a module that takes images
        self._restart(inputs if isinstance(inputs, Mapping) else {})
        self.input_masks = self._masks

    def masks_for(self, x: Tensor, source: object) -> Masks:
        """Return the masks that apply now to `x`, which its layer made from `source`."""
        encoded = self._encoder_output
        from_encoder = encoded is not None and (x is encoded or source is encoded)
        return self._encoder_masks if from_encoder else self._masks

    def hook(self, stack: ExitStack) -> None:
        """Hook the modules that take masks. Call it first, so that other hooks see them in time."""
        for module in self._model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            try:
                names = list(inspect.signature(module.forward).parameters)
            except ValueError:  # a built-in function has no signature
                continue
            if {*MASK_NAMES, _ENCODER_OUTPUT, _IMAGES}.intersection(names):
                hooks.before(stack, module, partial(self._enter, names))
                hooks.after(stack, module, self._leave)

    def _restart(self, arguments: Mapping[str, object]) -> None:
        self._masks = self._read(arguments, *_ENCODER_MASKS)
        self._decoder_masks = self._read(arguments, *_DECODER_MASKS, "labels")
        self._encoder_output: Tensor | None = None
        self._encoder_masks: Masks = {}
        self._outermost: int | None = None  # the depth of the running module that set the masks

    def _read(self, arguments: Mapping[str, object], *names: str) -> Masks:
        """Return the mask in the first of these arguments that holds a matrix, or no mask."""
        for name in names:
            given = arguments.get(name)
            if not isinstance(given, Tensor) or given.dim() != 2 or not given.numel():
                continue
            if name.endswith("padding_mask"):
                real = given == 0
            elif name == "labels":  # collators give the decoder no mask, but they pad its labels
                real = (given != _IGNORED_LABEL).flip(1).cumsum(1).flip(1) > 0
            else:  # ones and zeros, or the zeros and −infs that are added to the scores
                values = given.detach().float()
                real = values >= values.amax().clamp(max=1)
            return {real.shape: Mask(real, self._sequence_first)}
        return {}

    def _enter(self, names: list[str], args: tuple, kwargs: dict) -> None:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        own = self._read(arguments, *_ENCODER_MASKS)
        encoded = arguments.get("memory" if "tgt_key_padding_mask" in names else _ENCODER_OUTPUT)
        self._depth += 1
        if isinstance(encoded, Tensor) and self._encoder_output is None:  # a decoder begins
            self._encoder_output = encoded
            self._encoder_masks = self._read(arguments, "encoder_attention_mask") or self._masks
            own = own or self._read(arguments, *_DECODER_MASKS, "labels")
            self._masks = own or self._decoder_masks
            self._outermost = self._outermost or self._depth
        elif own and self._outermost is None:
            self._restart(arguments)
            self._outermost, self.input_masks = self._depth, self.input_masks or own
        elif own:
            self._masks = {**own, **self._masks}
        elif torch.is_tensor(arguments.get(_IMAGES)):  # its patches may be as many as the tokens
            self._suspended[self._depth], self._masks = self._masks, {}

    def _leave(self, args: tuple, output: object) -> None:
        if self._depth in self._suspended:
            self._masks = self._suspended.pop(self._depth)
        if self._outermost == self._depth:
            self._outermost = None
        self._depth -= 1
