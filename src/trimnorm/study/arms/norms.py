"""The table of norms. Each entry turns a model with stock batch norms into an arm's model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from trimnorm._torch import BatchNorm
from trimnorm.common.user_code import is_reference
from trimnorm.errors import UserError
from trimnorm.study.arms import replacements
from trimnorm.study.arms.gains import Scaling, as_set, as_twin, scale_gammas
from trimnorm.study.arms.own import install_own
from trimnorm.study.arms.replacements import NoNorm, batch_norms, group_norm
from trimnorm.study.schema import NormConfig
from trimnorm.surgery import convert, revert
from trimnorm.surgery.folding import is_trained

Calibrate = Callable[[nn.Module], None]


@dataclass(frozen=True)
class Norm:
    """All that a study knows of a norm. `apply_norm` calibrates, converts and installs, in turn."""

    keys: tuple[str, ...] = ()  # the arm's keys that it reads; any other is refused
    ours: bool = False  # the batch norms become trimnorm's
    filters: bool = False  # and those drop outliers, in calibration as in training
    scaling: Callable[[NormConfig], Scaling] = as_set
    install: Callable[[nn.Module, NormConfig, Path], None] | None = None  # any other change
    synchronisable: bool = True  # it keeps batch statistics, which ranks can share
    standardises: bool = True  # so that `scaling` tells how its output is spread

    def reads(self, key: str) -> bool:
        """Return whether an arm's key has any effect with this norm."""
        return self.synchronisable if key in ("sync_norm", "update_bn") else key in self.keys


def _replacing(make: Callable[[BatchNorm, NormConfig], nn.Module], *keys: str) -> Norm:
    """Return a norm that puts a layer without batch statistics where each batch norm was."""

    def install(model: nn.Module, config: NormConfig, _: Path) -> None:
        replacements.replace_batch_norms(model, lambda stock: make(stock, config))

    return Norm(keys, install=install, synchronisable=False)


_TARGETS = ("target_mean", "target_std")
NORMS = {
    "stock": Norm(),
    "filtered": Norm(("threshold", "variance_floor", *_TARGETS), ours=True, filters=True),
    "scaled": Norm((*_TARGETS, "compensate"), ours=True),
    "twin": Norm(_TARGETS, ours=True, scaling=as_twin),
    "none": replace(_replacing(lambda stock, _: NoNorm(stock)), standardises=False),
    "group": _replacing(group_norm, "groups"),
    "filtered-group": _replacing(group_norm, "groups", "threshold", "variance_floor"),
    "noisy": Norm(install=lambda model, *_: replacements.add_noise(model)),
}
OWN_NORM = "module:function"
_OWN = Norm(("args",), install=install_own, standardises=False)


def norm_of(name: str) -> Norm:
    """Return the entry for a value of an arm's key `norm`."""
    return _OWN if is_reference(name) else NORMS[name]


def scaling_of(config: NormConfig) -> Scaling:
    """Return the mean, deviation and gain that an arm's layers are built with."""
    return norm_of(config.norm).scaling(config)


def apply_norm(
    model: nn.Module,
    config: NormConfig,
    *,
    base: Path = Path(),
    sync: bool = False,
    calibrate: Calibrate | None = None,
) -> None:
    """Give a model an arm's norm, in place. No random number is drawn, so all arms start alike.

    `calibrate` moves a pretrained model onto the training data's statistics. Every arm gets it,
    or the control would differ from the others by more than its norm.
    """
    norm = norm_of(config.norm)
    if (norm.ours or norm.install) and not batch_norms(model):
        raise UserError(
            f'norm = "{config.norm}" changes the batch norms of a model, and this one has none; '
            "choose a model with nn.BatchNorm layers"
        )
    # torch's own synchronised norm runs on GPUs only, and drops the activation from timm's.
    sync = sync and norm.synchronisable
    stays_ours = norm.ours or sync
    threshold, floor = (config.threshold, config.variance_floor) if norm.filters else (None, 0.0)
    if calibrate and batch_norms(model):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the model is trained")  # advice to calibrate
            convert(model, threshold=threshold, variance_floor=floor)
        calibrate(model)
        if not stays_ours:
            revert(model)
    if stays_ours:
        scaling = norm.scaling(config)
        trained: set[nn.Module] = {layer for _, layer in batch_norms(model) if is_trained(layer)}
        convert(
            model,
            threshold=threshold,
            target_mean=scaling.mean,
            target_std=scaling.std,
            variance_floor=floor,
            sync=sync,
        )
        if scaling.gain != 1:
            scale_gammas(model, scaling.gain, trained)
    if norm.install:
        norm.install(model, config, base)
