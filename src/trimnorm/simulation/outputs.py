"""The default score: how far a model's outputs move from those of the wide model."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from trimnorm._torch import tree_map_only
from trimnorm.common import hooks
from trimnorm.errors import UserError
from trimnorm.inspection.measure.layers import float_tensors
from trimnorm.surgery.batches import Forward, run_batches

FEW_BATCHES = 4
_MOST_VALUES = 2**20  # kept of one output


class OutputError:
    """A score: the root mean square change of the outputs, over their deviation in the wide model.

    The first call is that of the wide model.
    """

    def __init__(self, forward: Forward | None) -> None:
        self.forward = forward
        self.batches: list[Any] = []
        self.wide: list[dict[str, Tensor]] = []

    def keeping_the_first(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            if len(self.batches) < FEW_BATCHES:
                self.batches.append(_copied(batch))
            yield batch

    def __call__(self, model: nn.Module) -> float:
        found = [self._outputs(model, batch) for batch in self.batches]
        self.wide = self.wide or found
        if [_shapes(outputs) for outputs in found] != [_shapes(outputs) for outputs in self.wide]:
            raise UserError(
                "rounding changes the shape of the model's output, so the two cannot be compared; "
                "give trimnorm.sensitivity a score=, or a forward= whose result has a fixed shape"
            )
        errors = []
        for role in dict.fromkeys(itertools.chain(*found)):
            wide, now = (
                torch.cat([outputs[role] for outputs in side if role in outputs]).double()
                for side in (self.wide, found)
            )
            usable = wide.isfinite()  # a mask may leave −inf
            wide, now = wide[usable], now[usable]
            if len(wide):
                spread = wide.var(correction=0) or wide.square().mean() or 1.0
                errors.append(float((now - wide).square().mean() / spread))
        if not errors:
            raise UserError(
                "the model's output holds no finite floating-point value to compare; "
                "give trimnorm.sensitivity a score=, or a forward= that returns the output"
            )
        return math.sqrt(sum(errors) / len(errors))

    def _outputs(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        seen: list[Any] = [None]
        given = self.forward

        def forward(model: nn.Module, batch: Any) -> None:
            assert given is not None
            if (returned := given(model, batch)) is not None:
                seen.append(returned)

        with ExitStack() as stack:
            hooks.after(stack, model, lambda _, output: seen.__setitem__(0, output))
            run_batches(model, [_copied(batch)], given and forward)
        tensors = dict(float_tensors(seen[-1]))
        if (logits := tensors.get(".logits")) is not None:
            # Softmax ignores what all classes share, which is most of GPT-2's logits.
            shared = logits.nan_to_num(0, 0, 0).mean(-1, keepdim=True, dtype=torch.float32)
            tensors = {".logits": logits - shared if logits.shape[-1:] > (1,) else logits}
        return {role: _thinned(x) for role, x in tensors.items()}


def _thinned(x: Tensor) -> Tensor:
    """A step that shares no factor with the shape visits every position of every dimension."""
    steps = itertools.count(math.ceil(x.numel() / _MOST_VALUES))
    step = next(step for step in steps if math.gcd(step, x.numel()) == 1)
    return x.detach().flatten()[::step].to("cpu", copy=True)


def _shapes(outputs: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {role: x.shape for role, x in outputs.items()}


def _copied(batch: Any) -> Any:
    """A model may overwrite its input, and a loader may use its memory again."""
    return tree_map_only(Tensor, Tensor.clone, batch)
