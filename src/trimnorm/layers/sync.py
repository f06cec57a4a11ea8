"""Filtered batch norm over the joined batch of several ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trimnorm.errors import UserError
from trimnorm.layers.batch import FilteredBatchNorm


class SyncFilteredBatchNorm(FilteredBatchNorm):
    """`nn.SyncBatchNorm`'s arguments, with the keywords of `FilteredBatchNorm2d`.

    In training, every rank of `process_group` (by default, all) filters against the joined batch.
    In eval mode, or without a process group, it is the plain layer.

    Not a subclass of `nn.SyncBatchNorm`, which DistributedDataParallel refuses on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **keywords
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise UserError(f"expected at least 2D input (got {input.dim()}D input)")

    def _group(self) -> "dist.ProcessGroup | None":
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        group = dist.group.WORLD if self.process_group is None else self.process_group
        return group if dist.get_world_size(group) > 1 else None
