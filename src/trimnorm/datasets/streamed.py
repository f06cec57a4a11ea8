"""Samples that are read as they are needed, by worker processes."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from trimnorm._torch import tree_map_only
from trimnorm.common.state import random_state_kept, seed_generators
from trimnorm.datasets import workers
from trimnorm.datasets.batches import Batch
from trimnorm.errors import UserError

Sample = tuple[Any, Any]


class Samples(Protocol):
    """(input, target) pairs by index. Reading one may draw from the global generators."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


def stack(samples: list[Sample]) -> Batch:
    try:
        inputs, targets = default_collate(samples)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"the samples do not stack into a batch ({error}); make them tensors of one shape"
        ) from error
    return tree_map_only(torch.Tensor, at_most_float32, Batch(inputs, targets))


def at_most_float32(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy's arrays and Python's floats stack as float64, which a float32 model refuses."""
    return tensor.float() if tensor.dtype == torch.float64 else tensor


@dataclass(eq=False)
class _BatchReader(Dataset):
    samples: Samples
    collate: Callable[[list[Sample]], Batch]

    def __getitem__(self, request: list[tuple[int, int]]) -> Batch | UserError:
        try:
            with random_state_kept():
                return self.collate([self._read(index, seed) for index, seed in request])
        except UserError as error:
            return error  # raised in a worker, its message would be wrapped in a traceback

    def _read(self, index: int, seed: int) -> Sample:
        seed_generators(seed)
        return self.samples[index]


@dataclass(frozen=True)
class StreamedSplit:
    samples: Samples
    device: torch.device
    workers: int | None
    collate: Callable[[list[Sample]], Batch] = stack

    def __len__(self) -> int:
        return len(self.samples)

    def batches(self, plan: Sequence[np.ndarray], seeds: np.ndarray | None) -> Iterator[Batch]:
        if not plan:
            return
        draws = np.arange(len(self)) if seeds is None else seeds
        requests = (list(zip(part.tolist(), draws[part].tolist(), strict=True)) for part in plan)
        # By the whole split and not by this plan, which may be the end of an epoch.
        count = min(self._worker_count(), math.ceil(len(self) / len(plan[0])))
        for batch in workers.read(self._reader, requests, count, pin=self.device.type == "cuda"):
            if isinstance(batch, UserError):
                raise batch
            yield tree_map_only(torch.Tensor, self._to_device, batch)

    @cached_property
    def _reader(self) -> _BatchReader:
        """The same in every epoch, since workers are kept for it."""
        return _BatchReader(self.samples, self.collate)

    def _to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=self.device.type == "cuda")

    def _worker_count(self) -> int:
        if multiprocessing.current_process().daemon:
            return 0  # a daemon may have no children
        if self.workers is not None:
            return self.workers
        cores = os.cpu_count() or 1
        # On a CPU the training step itself needs most of the cores.
        cores_per_worker = torch.cuda.device_count() if self.device.type == "cuda" else 4
        return min(8, cores // cores_per_worker)
