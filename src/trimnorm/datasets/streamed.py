"""Samples that are read as they are needed, by worker processes."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

from trimnorm.common.batches import Batch, map_tensors
from trimnorm.common.state import random_state_kept, seed_generators
from trimnorm.datasets.data import Plan
from trimnorm.datasets.workers import Request, read
from trimnorm.errors import UserError


class Samples(Protocol):
    """Samples by index. Reading one may draw from the global generators."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Batch: ...


def stack(samples: Sequence[Batch]) -> Batch:
    """Stack the samples' inputs and targets, as a DataLoader does."""
    try:
        batch = Batch(*default_collate([sample[:2] for sample in samples]))
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"the samples do not stack into a batch ({error}); make them tensors of one shape"
        ) from error
    return map_tensors(at_most_float32, batch)


def at_most_float32(tensor: Tensor) -> Tensor:
    """Narrow float64, as which NumPy's arrays and Python's floats stack, for a float32 model."""
    return tensor.float() if tensor.dtype == torch.float64 else tensor


@dataclass(frozen=True, eq=False)
class StreamedSplit(Dataset):
    """A split that is read sample by sample. As a Dataset, it maps a request to a whole batch."""

    samples: Samples
    device: torch.device
    workers: int | None  # None: by the number of cores
    collate: Callable[[Sequence[Batch]], Batch] = stack

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, request: Request) -> Batch | UserError:
        samples = []
        try:
            with random_state_kept():
                for index, seed in request:
                    seed_generators(seed)
                    samples.append(self.samples[index])
                return self.collate(samples)
        except UserError as error:
            return error  # raised in a worker, its message would be wrapped in a traceback

    def batches(self, plan: Plan, seeds: np.ndarray | None) -> Iterator[Batch]:
        if not plan:
            return
        on_gpu = self.device.type == "cuda"
        count = self.workers
        if multiprocessing.current_process().daemon:
            count = 0  # a daemon may have no children
        elif count is None:
            # On a CPU the training step itself needs most of the cores.
            count = min(8, (os.cpu_count() or 1) // (torch.cuda.device_count() if on_gpu else 4))
        # By the whole split and not by this plan, which may be the end of an epoch.
        count = min(count, math.ceil(len(self) / len(plan[0])))
        requests = (
            list(zip(part.tolist(), (part if seeds is None else seeds[part]).tolist(), strict=True))
            for part in plan
        )
        for batch in read(self, requests, count, pin_memory=on_gpu):
            if isinstance(batch, UserError):
                raise batch
            yield map_tensors(lambda x: x.to(self.device, non_blocking=on_gpu), batch)
