"""The records that pass between the layers and the backends."""

from typing import NamedTuple

from torch import Tensor

# Rows of `stats`, a float64 (STAT_ROWS, C) tensor: all that backward needs beside x.
LOW, HIGH = 0, 1  # a value is kept if LOW <= x <= HIGH, compared exactly
COUNT, ALL_MEAN, ALL_VAR = 2, 3, 4  # n, μ, v
KEPT, MEAN, VAR = 5, 6, 7  # k, μ′, v′, after the edge rules and the floor
STAT_ROWS = 8

# Rows of `tally`, a float64 (TALLY_ROWS, C) tensor that each training step adds to.
STEPS = 0  # 1
DROPPED = 1  # 1 − k/n
COLLAPSED = 2  # 1 if v′ < COLLAPSE_RATIO·v
TALLY_ROWS = 3

# Below this the output is over ten times the stock layer's.
COLLAPSE_RATIO = 0.01


class Settings(NamedTuple):
    """The method's constants, already checked."""

    threshold: float  # inf: no filtering
    eps: float  # as the user gave it, not folded
    target_mean: float
    target_std: float
    variance_floor: float
    activation: str | None


class Running(NamedTuple):
    """Running statistics as stored, with the target folded in. Updated in place."""

    mean: Tensor
    var: Tensor
    momentum: float | Tensor  # a float64 scalar on the device, for a cumulative average

    def unversioned(self) -> "Running":
        """The same memory, but autograd does not see writes, as with the stock layer's update.

        The pending backward of an eval-mode call may hold these buffers.
        """
        return Running(self.mean.data, self.var.data, self.momentum)


class Saved(NamedTuple):
    """What forward leaves for backward."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    stats: Tensor
    # Only for an activation after a residual: the output for ReLU, the residual for SiLU.
    extra: Tensor | None


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None  # only with `Saved.extra`; else it is the output's gradient
