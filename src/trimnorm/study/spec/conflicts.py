"""Refuse settings that are valid alone, but together would be ignored or defeat their purpose."""

from collections.abc import Sequence

from trimnorm.common.names import suggestion
from trimnorm.common.user_code import is_reference
from trimnorm.datasets import DataConfig
from trimnorm.errors import UserError
from trimnorm.formats import FORMATS, get_format
from trimnorm.study.arms.norms import scaling_of
from trimnorm.study.schema import UNROUNDED
from trimnorm.study.store.records import Trial

_NOT_WITH_OWN_NORM = {
    "sync_norm": "only your function can build a layer that shares its statistics",
    "round_before_affine": "only your layer knows where it applies γ and β",
}


def check_conflicts(trials: Sequence[Trial]) -> None:
    """Check each trial's settings against one another, then those that the trials share."""
    labels = set()
    rounding_arms = {trial.arm for trial in trials if trial.config.train.rounds}
    for trial in trials:
        config, train, arm = trial.config, trial.config.train, f"arms.{trial.arm}"
        own_keys = trial.settings.keys() - trial.condition
        # A report tells arms apart by their labels, and would pool two that share one.
        if (label := (repr(trial.condition), trial.label, trial.seed)) in labels:
            raise UserError(
                f'{arm} makes a second arm labelled "{trial.label}"; give its lists values that '
                "read differently, or put them in arms of their own"
            )
        labels.add(label)
        if config.data.validate_on_train and "train_limit" in own_keys:
            raise UserError(
                f"{arm}.train_limit would change the validation set too, since "
                "data.validate_on_train is set; remove one of the two"
            )
        for key, reason in _NOT_WITH_OWN_NORM.items():
            if is_reference(config.norm.norm) and getattr(train, key):
                raise UserError(f"{arm} cannot use {key}: {reason}; set {key} = false in that arm")
        if train.clip_norm and scaling_of(config.norm).mimics:
            raise UserError(
                f"{arm} cannot use clip_norm: a twin or compensated arm rescales γ's gradient, so "
                "clipping would make it another training; remove clip_norm"
            )
        if train.compress and train.compile:
            raise UserError(
                f"{arm} cannot use both compress and compile: a compressed model runs uncompiled; "
                "set compile = false in that arm"
            )
        if train.rounds and train.round_gradients and train.precision == "float16":
            raise UserError(
                f"{arm} cannot use round_gradients in float16: the loss scale would saturate the "
                'rounded gradients; use precision = "bfloat16" or "float32"'
            )
        for key in "round_before_affine", "round_gradients":
            # Set for all arms, it is in use as long as one of them rounds.
            in_use = trial.arm in rounding_arms if key in own_keys else rounding_arms
            if getattr(train, key) and not in_use:
                raise UserError(
                    f"{key} would be ignored in {arm}, which has no activation_format; add one, "
                    'such as "float8_e4m3fn"'
                )

    for name in {trial.config.train.activation_format for trial in trials} - {UNROUNDED}:
        try:
            signed = get_format(name).signed
        except UserError as error:
            hint = "" if "did you mean" in str(error) else suggestion(name, FORMATS)
            raise UserError(f"activation_format: {error}{hint}") from None
        if not signed:
            raise UserError(f"activation_format {name} has no sign; choose a format with one")
    _check_corruption(trials)


def _check_corruption(trials: Sequence[Trial]) -> None:
    """Refuse a key about corrupted samples that no trial of the study would read."""
    data = [trial.config.data for trial in trials]
    train = [trial.config.train for trial in trials]
    corrupted = [table for table in data if table.corrupt_fraction]
    is_set = {
        "corrupt_kind": any(table.corrupt_kind != DataConfig.corrupt_kind for table in data),
        "drop_corrupted": any(table.drop_corrupted for table in train),
        "clip_inputs": any(table.clip_inputs for table in train),
    }
    for key in filter(is_set.get, is_set):
        if not corrupted:
            raise UserError(
                f"{key} would be ignored, since no sample is corrupted; remove it, or set "
                "corrupt_fraction in [data], such as 0.01"
            )
    if is_set["clip_inputs"] and all(table.corrupts_targets for table in corrupted):
        raise UserError("clip_inputs would be ignored, since only targets are corrupted; remove it")
    scales = any(table.corrupt_kind == "scaled" for table in data)
    if not scales and any(table.corrupt_scale != DataConfig.corrupt_scale for table in data):
        raise UserError('corrupt_scale is read by corrupt_kind = "scaled" alone; remove it')
