"""A group norm in the terms of a batch norm, so that the same steps serve both.

A set is one group of one sample. To take the statistics, each set is a channel of a batch of one.
To apply them and to go back, each channel of each sample is, and it borrows its set's statistics.
`stats` is (N, rows, groups): a batch norm's table for each sample.
"""

import math

import torch
from torch import Tensor

from trimnorm.kernels import channels


def as_sets(x: Tensor, num_groups: int) -> Tensor:
    size = x.shape[1] // num_groups * math.prod(x.shape[2:])
    return x.reshape(1, x.shape[0] * num_groups, size)


def as_channels(x: Tensor, *others: Tensor | None) -> list:
    """x and tensors of its shape, each as a contiguous (1, N·C, plane)."""
    shape = 1, x.shape[0] * x.shape[1], math.prod(x.shape[2:])
    return [None if t is None else t.contiguous().view(shape) for t in (x, *others)]


def repeated(x: Tensor, *parameters: Tensor | None) -> list:
    """Repeat γ and β for each sample."""
    return [None if p is None else p.repeat(x.shape[0]) for p in parameters]


def by_sample(table: Tensor, x: Tensor, num_groups: int) -> Tensor:
    """Turn a (rows, sets) table into a group norm's `stats`."""
    return table.view(table.shape[0], x.shape[0], num_groups).transpose(0, 1).contiguous()


def by_set(stats: Tensor) -> Tensor:
    return stats.transpose(0, 1).flatten(1)


def by_channel(stats: Tensor, x: Tensor) -> Tensor:
    members = x.shape[1] // stats.shape[2]
    return stats.transpose(0, 1)[..., None].expand(-1, -1, -1, members).flatten(1).contiguous()


def shared_sums(
    sums: Tensor, x: Tensor, weight: Tensor | None, num_groups: int
) -> tuple[Tensor, Tensor | None]:
    """From each channel's own sums, the sums and γ with which `backward_apply` gives ∂L/∂x.

    That step takes γ·(g − a line made of the sums). A set needs γ·g − a line made of Σ γ·sums over
    its channels, so each channel gets those totals divided by its γ, which is raised if it is 0.
    """
    sums = sums.view(2, x.shape[0], num_groups, x.shape[1] // num_groups)
    if weight is None:
        return sums.sum(3, keepdim=True).expand_as(sums).flatten(1).contiguous(), None
    weight = weight.to(torch.promote_types(weight.dtype, torch.float32)).reshape(num_groups, -1)
    totals = (sums * weight).sum(3, keepdim=True)
    size = weight.abs()
    # Beside the group's largest γ, this changes far less than rounding does.
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    least = size.amax(1, keepdim=True) * eps**2
    weight = torch.where(size < least, least, weight)
    shared = totals / torch.where(weight == 0, 1.0, weight)  # if all γ are 0, so are the totals
    return shared.flatten(1).to(sums.dtype), weight.flatten().repeat(x.shape[0])


def track(stats: Tensor, tally: Tensor | None) -> None:
    """Add this step to the tally, whose one column holds the mean over the sets."""
    if tally is not None and stats.shape[0]:
        tally.add_(channels.tally_step(by_set(stats)).mean(1, keepdim=True))
