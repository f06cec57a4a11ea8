"""Apply all of an arm's changes to a model, in the order that they need."""

from pathlib import Path
from typing import TypeVar

from torch import nn

from trimnorm.common.batches import map_tensors
from trimnorm.errors import UserError
from trimnorm.guards.attach import attach_guard
from trimnorm.guards.samples import SampleGuard
from trimnorm.study.arms.norms import Calibrate, apply_norm
from trimnorm.study.arms.replacements import batch_norms, is_own
from trimnorm.study.arms.rounding import add_rounding
from trimnorm.study.schema import TrialConfig

T = TypeVar("T")


def make_variant(
    model: nn.Module,
    config: TrialConfig,
    *,
    base: Path = Path(),
    sync: bool = False,
    calibrate: Calibrate | None = None,
    guard: SampleGuard | None = None,
) -> None:
    """Give a model a trial's precision, norm, guard and rounding, in place.

    Args:
        model: with stock batch norms.
        config: the trial's settings.
        base: where the module of a user's norm is found.
        sync: whether the norms share their statistics between processes.
        calibrate: as for `apply_norm`.
        guard: the guard to attach if the trial has one; by default a new one.
    """
    float64 = config.train.precision == "float64"
    if float64:  # first, so that what is folded into the norms is not rounded to float32
        model.double().register_forward_pre_hook(lambda _, inputs: to_float64(inputs))
    apply_norm(model, config.norm, base=base, sync=sync, calibrate=calibrate)
    for layer in filter(is_own, model.modules()):
        if config.train.update_bn and list(layer.buffers()) and not batch_norms(layer):
            raise UserError(
                f"update_bn resets the statistics of batch norms alone, and would miss those of "
                f"your {type(layer).__name__}; set update_bn = false in its arm"
            )
    if config.train.guard:  # now, since it may sit within a layer that the norm replaces
        attach_guard(model, guard)
    if float64:
        model.double()  # any new layers
    if config.train.rounds:
        add_rounding(model, config.train)


def to_float64(tensors: T) -> T:
    """Return any nest of tensors with its floating-point ones in float64."""
    return map_tensors(lambda x: x.double() if x.is_floating_point() else x, tensors)
