"""One of the processes that train a model together."""

from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Replica:
    """This process's device, and its rank among the processes that share the training."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the first process, which alone writes to the study's folder."""
        return self.rank == 0

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def anywhere(self, *flags: bool) -> list[bool]:
        """Return for each flag whether any rank has set it. This never waits for a GPU."""
        if self.world_size == 1:
            return list(flags)
        return self.total(torch.tensor(flags, dtype=torch.int32)).bool().tolist()
