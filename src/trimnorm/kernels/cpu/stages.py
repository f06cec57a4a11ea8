"""The stages that a job can run, and the order in which each of the backend's steps runs them."""

from collections.abc import Callable
from dataclasses import dataclass

from trimnorm.kernels.cpu import coding, coefficients, passes, statistics
from trimnorm.kernels.cpu.job import PARTIAL_ROWS


@dataclass(frozen=True, eq=False)
class Pass:
    """A stage that goes over x. Any other stage is a function of (job, like, channel)."""

    step: Callable[..., passes.Sums]
    summed: int = 0  # rows of `Job.partials` that it fills
    activates: bool = False
    backwards: bool = False  # it starts where the pass before it ended, which is still in cache


Stage = Pass | Callable[..., None]
Stages = tuple[Stage, ...]

_SUM_ALL = Pass(passes.sum_all, summed=2)
_SUM_KEPT = Pass(passes.sum_kept, summed=3, backwards=True)
_APPLY = Pass(passes.apply, activates=True)
SUM_GRAD = Pass(passes.sum_grad, summed=2, activates=True)
APPLY_GRAD = Pass(passes.apply_grad, activates=True, backwards=True)
_FILTER = coefficients.load_bounds, _SUM_KEPT, statistics.finish_kept
_BELOW_SUMS = coefficients.load_bounds, coefficients.load_slopes, APPLY_GRAD

MOMENTS = statistics.pick_centre, _SUM_ALL, statistics.finish_all
KEPT_MOMENTS = statistics.pick_centre, *_FILTER
APPLY = coefficients.load_affine, _APPLY
BACKWARD_SUMS = coefficients.load_affine, SUM_GRAD, coefficients.finish_grad
BACKWARD_APPLY = coefficients.load_affine, *_BELOW_SUMS
REBUILD = coding.load_codebook, Pass(passes.rebuild, activates=True)

UNFILTERED_FORWARD = *MOMENTS, statistics.set_bounds, statistics.settle, *APPLY
FORWARD = *MOMENTS, statistics.set_bounds, *_FILTER, statistics.settle, *APPLY
BACKWARD = *BACKWARD_SUMS, *_BELOW_SUMS

_SUM_ALL_WITH_RANGE = Pass(passes.sum_all_with_range, summed=PARTIAL_ROWS)
_LOAD_RANGE = coding.load_range, coefficients.load_bounds
_ENCODE = coding.write_codebook, Pass(passes.apply_and_encode, activates=True)
_WITH_CODES: dict[Stage, Stages] = {
    _SUM_ALL: (_SUM_ALL_WITH_RANGE,),
    statistics.settle: (statistics.settle, *_LOAD_RANGE),
    _APPLY: _ENCODE,
    SUM_GRAD: (coding.load_codebook, Pass(passes.sum_grad_from_codes, summed=2, activates=True)),
    APPLY_GRAD: (Pass(passes.apply_grad_from_codes, activates=True, backwards=True),),
}


def with_codes(stages: Stages) -> Stages:
    """The same step for a call that writes codes, or reads them in place of x."""
    if stages is APPLY:  # no pass has found the range
        stages = statistics.pick_centre, _SUM_ALL, *_LOAD_RANGE, *stages
    elif stages is BACKWARD_APPLY:
        stages = coding.load_codebook, *stages
    return tuple(new for stage in stages for new in _WITH_CODES.get(stage, (stage,)))
