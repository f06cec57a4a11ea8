"""The model that `trimnorm inspect` looks into, with its inputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from torch import nn

from trimnorm.common.batches import Batch, call_model, map_tensors, named_tensors
from trimnorm.datasets.examples import Examples, Feed
from trimnorm.errors import UserError

_WRONG_INPUT = RuntimeError, ValueError, TypeError, AssertionError, IndexError, AttributeError


@dataclass(frozen=True)
class Subject:
    """A model on `device`, what to call it in a report, and the inputs to run it on."""

    title: str
    model: nn.Module
    device: torch.device
    examples: Examples
    feed: Feed

    def batches(self, examples: Examples, doing: str) -> Iterator[Batch]:
        """Yield the batches of `examples`, under a progress bar that is labelled `doing`."""
        size = examples.size and min(examples.size, self.feed.limit or examples.size)
        total = size and math.ceil(size / self.feed.batch_size)
        console = Console(stderr=True)
        batches, quiet = examples.batches(self.feed), not console.is_terminal
        yield from track(batches, doing, total, console=console, transient=True, disable=quiet)

    def forward(self, model: nn.Module, batch: Batch) -> object:
        """Run the model on a copy of the inputs in its own float type, as it may overwrite them."""
        floats = (each.dtype for each in model.parameters() if each.is_floating_point())
        dtype = next(floats, torch.float32)
        inputs = map_tensors(
            lambda x: x.to(self.device, dtype if x.is_floating_point() else None, copy=True),
            batch.inputs,
        )
        try:
            return call_model(model, [inputs]) if self.examples.keywords else model(inputs)
        except _WRONG_INPUT as error:
            shapes = [str(tuple(x.shape)) for _, x in named_tensors(inputs)]
            raise UserError(
                f"{self.title} fails on a batch of shape {', '.join(shapes[:3])}: "
                f"{error}\nGive inputs as the model takes them, or try another --batch-size. For "
                "pictures, MODEL may be a module:function that returns (model, preprocess)"
            ) from error
