"""The table of norms. Each entry turns a model with stock batch norms into an arm's model."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from trimnorm.errors import UserError
from trimnorm.study.arms.gains import Scaling, scale_gammas
from trimnorm.study.arms.replacements import (
    NoNorm,
    add_noise,
    batch_norms,
    group_norm,
    replace_batch_norms,
)
from trimnorm.study.spec.schema import NormConfig
from trimnorm.surgery import convert, revert
from trimnorm.surgery.folding import is_trained

Calibrate = Callable[[nn.Module], None]


@dataclass(frozen=True)
class Norm:
    """`ours`: trimnorm's batch norm replaces the stock one. `finish` is any further change."""

    keys: tuple[str, ...] = ()  # the arm's keys that it reads; any other is refused
    ours: bool = False
    finish: Callable[[nn.Module, NormConfig], None] | None = None
    synchronisable: bool = True  # it keeps batch statistics, which ranks can share

    @property
    def filters(self) -> bool:
        return "threshold" in self.keys

    def reads(self, key: str) -> bool:
        return self.synchronisable if key == "sync_norm" else key in self.keys


def _remove(model: nn.Module, _: NormConfig) -> None:
    replace_batch_norms(model, NoNorm)


def _add_noise(model: nn.Module, _: NormConfig) -> None:
    add_noise(model)


def _group(model: nn.Module, config: NormConfig) -> None:
    replace_batch_norms(model, lambda norm: group_norm(norm, config.groups, _threshold(config)))


NORMS = {
    "stock": Norm(),
    "filtered": Norm(("threshold", "variance_floor", "target_mean", "target_std"), ours=True),
    "scaled": Norm(("target_mean", "target_std", "compensate"), ours=True),
    "twin": Norm(("target_mean", "target_std"), ours=True),
    "none": Norm(finish=_remove, synchronisable=False),
    "group": Norm(("groups",), finish=_group, synchronisable=False),
    "filtered-group": Norm(("groups", "threshold"), finish=_group, synchronisable=False),
    "noisy": Norm(finish=_add_noise),
}


def apply_norm(
    model: nn.Module, config: NormConfig, *, sync: bool = False, calibrate: Calibrate | None = None
) -> None:
    """Change the model in place. Draws no random number, so all arms start from the same weights.

    `calibrate` moves a pretrained model onto the training data's statistics. Every arm gets it,
    or the control would differ from the others by more than its norm.
    """
    norm = NORMS[config.norm]
    if (norm.ours or norm.finish) and not batch_norms(model):
        raise UserError(
            f'norm = "{config.norm}" changes the batch norms of a model, and this one has none; '
            "choose a model with nn.BatchNorm layers"
        )
    # torch's own synchronised norm runs on GPUs only, and drops the activation from timm's.
    sync = sync and norm.synchronisable
    stays_ours = norm.ours or sync
    if calibrate and batch_norms(model):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the model is trained")  # advice to calibrate
            threshold = _threshold(config) if norm.ours else None
            convert(model, threshold=threshold, variance_floor=config.variance_floor)
        calibrate(model)
        if not stays_ours:
            revert(model)
    if stays_ours:
        scaling = Scaling.of(config)
        trained: set[nn.Module] = {layer for _, layer in batch_norms(model) if is_trained(layer)}
        convert(
            model,
            threshold=_threshold(config),
            target_mean=scaling.mean,
            target_std=scaling.std,
            variance_floor=config.variance_floor,
            sync=sync,
        )
        if scaling.gain != 1:
            scale_gammas(model, scaling.gain, trained)
    if norm.finish:
        norm.finish(model, config)


def _threshold(config: NormConfig) -> float | None:
    return config.threshold if NORMS[config.norm].filters else None
