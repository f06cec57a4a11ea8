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

# Rows of a codebook, a float32 (CODEBOOK_ROWS, C) tensor; see `codes`. A group norm's has a column
# for each channel of each sample.
KNEE = 0  # the |d| at which a step has doubled
SPLIT, PIVOT = 1, 2  # the first cell above the activation's kink, and the kink's t
STEP_BELOW, STEP_ABOVE = 3, 4  # in t, on each side of the kink; negative where γ is
FIRST_KEPT, LAST_KEPT = 5, 6  # the codes of the values that the filter kept
CENTRE, SCALE, SHIFT = 7, 8, 9  # d = x − CENTRE, and z = d·SCALE + SHIFT
CODEBOOK_ROWS = 10

KNEE_DEVIATIONS = 2.0
FLOORED_KNEE_DEVIATIONS = 0.25  # where the floor binds, most values lie far within one deviation
FINEST_STEP = 1024.0  # so that the middle of a cell lies well clear of the kink in float32
JUST_BELOW = 2.0**-12  # keeps a value on the kink out of the first cell above it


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


class Coding(NamedTuple):
    """How values are to be coded."""

    bits: int
    spare: int  # codes at each end that only dropped values take: 1, or 0 with no filter
    kink: float  # the z that lies on a border between two cells
    second_kink: float  # a larger one that does too, or inf
    favour: float  # how much more the side above the kink matters than the side below


class Codes(NamedTuple):
    """What a norm saves in place of x inside `trimnorm.compress`. Forward fills the tensors."""

    data: Tensor  # uint8, laid out as the backend likes
    codebook: Tensor
    coding: Coding


class Saved(NamedTuple):
    """What forward leaves for backward."""

    x: Tensor  # with `codes`, any tensor of x's shape, dtype and layout
    weight: Tensor | None
    bias: Tensor | None
    extra: Tensor | None  # only for an activation after a residual: that, or the output
    stats: Tensor
    codes: Codes | None = None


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
    codes: Tensor | None = None
    codebook: Tensor | None = None
    sums: Tensor | None = None  # per-channel results that one launch leaves for the next
