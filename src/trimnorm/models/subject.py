"""What a command looks into: a model, and the way to feed it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from trimnorm._torch import tree_leaves, tree_map_only
from trimnorm.datasets.examples import Examples, Feed, Named
from trimnorm.errors import UserError

_WRONG_INPUT = RuntimeError, ValueError, TypeError, AssertionError, IndexError, AttributeError


@dataclass(frozen=True)
class Subject:
    title: str
    model: nn.Module  # on `device`
    device: torch.device
    examples: Examples
    feed: Feed

    def batches(self, examples: Examples, doing: str) -> Iterator[Named]:
        """With a progress bar that is labelled `doing`."""
        total = None if examples.size is None else len(self.feed.plan(examples.size))
        console = Console(stderr=True)
        batches, quiet = examples.batches(self.feed), not console.is_terminal
        yield from track(batches, doing, total, console=console, transient=True, disable=quiet)

    def forward(self, model: nn.Module, batch: Named) -> Any:
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        dtype = next(floats, torch.float32)

        def moved(x: Tensor) -> Tensor:
            # A copy, since a model may overwrite its input, and a batch may be run again.
            return x.to(self.device, dtype if x.is_floating_point() else None, copy=True)

        inputs = tree_map_only(Tensor, moved, batch.inputs)
        try:
            return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
        except _WRONG_INPUT as error:
            shapes = [tuple(x.shape) for x in tree_leaves(inputs) if isinstance(x, Tensor)]
            raise UserError(
                f"{self.title} fails on a batch of shape {', '.join(map(str, shapes[:3]))}: "
                f"{error}\nGive inputs as the model takes them, or try another --batch-size. For "
                "pictures, MODEL may be a module:function that returns (model, preprocess)"
            ) from error
