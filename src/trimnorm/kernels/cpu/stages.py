"""The stages that a job can run, and the order in which each of the backend's steps runs them."""

from dataclasses import dataclass
from typing import Any

from trimnorm.kernels.cpu import coefficients, passes, statistics


@dataclass(frozen=True, eq=False)
class Pass:
    """A stage that goes over x. Any other stage is a function of (job, like, channel)."""

    step: Any
    summed: int = 0  # rows of partial sums: 0, 2 or 3
    activates: bool = False
    backwards: bool = False  # it starts where the pass before it ended, which is still in cache


Stages = tuple[Any, ...]

_SUM_KEPT = Pass(passes.sum_kept, summed=3, backwards=True)
SUM_GRAD = Pass(passes.sum_grad, summed=2, activates=True)
APPLY_GRAD = Pass(passes.apply_grad, activates=True, backwards=True)
_FILTER = coefficients.load_bounds, _SUM_KEPT, statistics.finish_kept
_BELOW_SUMS = coefficients.load_bounds, coefficients.load_slopes, APPLY_GRAD

MOMENTS = statistics.pick_centre, Pass(passes.sum_all, summed=2), statistics.finish_all
KEPT_MOMENTS = statistics.pick_centre, *_FILTER
APPLY = coefficients.load_affine, Pass(passes.apply, activates=True)
BACKWARD_SUMS = coefficients.load_affine, SUM_GRAD, coefficients.finish_grad
BACKWARD_APPLY = coefficients.load_affine, *_BELOW_SUMS

UNFILTERED_FORWARD = *MOMENTS, statistics.set_bounds, statistics.settle, *APPLY
FORWARD = *MOMENTS, statistics.set_bounds, *_FILTER, statistics.settle, *APPLY
BACKWARD = *BACKWARD_SUMS, *_BELOW_SUMS
