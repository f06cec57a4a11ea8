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
    """The method's constants, already checked: floats, and last the activation's name."""

    threshold: float  # inf: no filtering
    eps: float  # as the user gave it, not folded
    target_mean: float = 0.0
    target_std: float = 1.0
    variance_floor: float = 0.01
    activation: str | None = None


UNUSED = Settings(0.0, 0.0)  # for a step that reads none


class Inputs(NamedTuple):
    """The tensors that get gradients."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None


class Running(NamedTuple):
    """Running statistics as stored, with the target folded in. Updated in place."""

    mean: Tensor
    var: Tensor
    momentum: float | Tensor  # a float64 scalar on the device, for a cumulative average
    steps: Tensor | None = None  # num_batches_tracked; a call that fails does not count

    def unversioned(self) -> "Running":
        """The same memory, but autograd does not see writes, as with the stock layer's update.

        The pending backward of an eval-mode call may hold these buffers.
        """
        return Running(self.mean.data, self.var.data, self.momentum, self.steps)


class Saved(NamedTuple):
    """What forward leaves for backward."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    extra: Tensor | None  # only for an activation after a residual: that, or the output
    stats: Tensor


class Gradients(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None  # only with `Saved.extra`; else it is the output's gradient


class Tensors(NamedTuple):
    """All that a launch on Numba or Triton touches. It starts as `Inputs` and `Saved` do."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    added: Tensor | None = None  # the residual going forward, and `Saved.extra` going back
    stats: Tensor | None = None
    out: Tensor | None = None
    grad_weight: Tensor | None = None
    grad_bias: Tensor | None = None
    grad_residual: Tensor | None = None
    grad: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    tally: Tensor | None = None
    sums: Tensor | None = None  # per-channel results that one launch leaves for the next
