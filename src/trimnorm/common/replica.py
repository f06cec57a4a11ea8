"""One of the processes that train a model together."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class Replica:
    """This process's device, and its rank among the processes that share the training."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def leads(self) -> bool:
        """Only the leader writes to the folder."""
        return self.rank == 0

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def anywhere(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank has raised it. Never waits for the GPU."""
        if self.world_size == 1:
            return list(flags)
        return self.total(torch.tensor(flags, dtype=torch.int32)).bool().tolist()
