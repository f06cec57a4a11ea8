"""Filtered batch norm over the joined batch of several ranks."""

from abc import ABCMeta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.types import Device

from trimnorm.errors import UserError
from trimnorm.layers.batch import FilteredBatchNorm


class _Synchronised(FilteredBatchNorm):
    process_group: "dist.ProcessGroup | None"

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise UserError(f"expected at least 2D input (got {input.dim()}D input)")

    def _group(self) -> "dist.ProcessGroup | None":
        if not (dist.is_available() and dist.is_initialized()):
            return None
        group = dist.group.WORLD if self.process_group is None else self.process_group
        return group if dist.get_world_size(group) > 1 else None


# Tools find norms with `isinstance(m, (nn.BatchNorm2d, nn.SyncBatchNorm))`. This layer has to be
# the former, since DistributedDataParallel refuses the latter on the CPU.
class SyncFilteredBatchNorm(_Synchronised, nn.BatchNorm2d, metaclass=ABCMeta):
    """Filtered batch norm over the joined batch of all ranks, for input of shape (N, C, ...).

    In training it gives what one process would on the joined batch, also with uneven or empty
    ranks, on the CPU as on GPUs. In eval mode, or without a process group, it is the plain layer.

    It also takes `eps`, `momentum`, `affine`, `track_running_stats`, `device`, `dtype`, `bias`,
    `threshold`, `target_mean`, `target_std`, `variance_floor` and `activation`, which
    `FilteredBatchNorm2d` describes.

    Args:
        num_features: The number of channels, C.
        process_group: The ranks to join; by default all.

    Examples:
        >>> norm = trimnorm.SyncFilteredBatchNorm(64)
        >>> y = norm(torch.randn(2, 64, 14, 14))
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        threshold: float | None = 4.0,
        target_mean: float = 0.0,
        target_std: float = 1.0,
        variance_floor: float = 0.01,
        activation: str | None = None,
    ) -> None:
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats, device, dtype),
            bias=bias,
            threshold=threshold,
            target_mean=target_mean,
            target_std=target_std,
            variance_floor=variance_floor,
            activation=activation,
        )
        self.process_group = process_group

    def __setstate__(self, state: dict[str, object]) -> None:
        from trimnorm.migrations.pickles import upgrade_synchronised

        super().__setstate__(state)
        upgrade_synchronised(self)


@SyncFilteredBatchNorm.register
class SyncFilteredBatchNorm1d(_Synchronised, nn.BatchNorm1d):
    """What `convert(sync=True)` makes of `nn.BatchNorm1d`, so that tools do not take it for 2D."""


@SyncFilteredBatchNorm.register
class SyncFilteredBatchNorm3d(_Synchronised, nn.BatchNorm3d):
    """What `convert(sync=True)` makes of `nn.BatchNorm3d`, so that tools do not take it for 2D."""
