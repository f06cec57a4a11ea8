"""A trial's folder is named after all that decides its result, so none is ever reused wrongly."""

import hashlib
import json
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from trimnorm.common.names import slug
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.datasets import DataConfig, data_task, find_source
from trimnorm.models import ModelConfig, check_model, fingerprint_model
from trimnorm.study.schema import NormConfig, TrainConfig, TrialConfig
from trimnorm.study.spec.plan import Study
from trimnorm.study.store.records import Json, Trial
from trimnorm.tasks.own_metrics import metric_function

_DEFAULTS = asdict(TrialConfig(DataConfig(), ModelConfig(), TrainConfig(), NormConfig(norm="")))
# The data's fingerprint stands for its path, so that data can move; the others change no result.
_NOT_IDENTITY = {("data", "path"), ("data", "workers"), ("data", "download")}


def assign_folders(study: Study, world_size: int = 1) -> Study:
    """Check the data and the models against what is on disk, and name every trial's folder."""
    data_contents = cache(lambda data: find_source(data, study.base).fingerprint())

    @cache
    def contents(data: DataConfig, model: ModelConfig) -> list[str]:
        digest = data_contents(data)
        check_model(model, study.base, data_task(data, study.base))
        return [digest, fingerprint_model(model, study.base)]

    @cache
    def norm_code(arm: str, norm: str) -> list[str]:
        if not is_reference(norm):
            return []
        return [UserFunction(f"arms.{arm}.norm", norm, study.base).fingerprint()]

    @cache
    def metric_code(name: str, function: str) -> str:
        return f"{name} {function} {metric_function(name, function, study.base).fingerprint()}"

    def with_folder(trial: Trial) -> Trial:
        files = [
            *contents(trial.config.data, trial.config.model),
            *norm_code(trial.arm, trial.config.norm.norm),
            *sorted(metric_code(*metric) for metric in trial.metric_functions.items()),
        ]
        return replace(trial, folder=folder_name(trial, files, world_size))

    return replace(study, trials=[with_folder(trial) for trial in study.trials])


def folder_name(trial: Trial, fingerprints: list[str], world_size: int) -> str:
    chosen = _chosen(trial.to_json()["config"])
    if not trial.config.data.corrupt_fraction:  # so that a list of kinds shares its clean trials
        chosen["data"].pop("corrupt_kind", None)
    identity = json.dumps([trial.arm, trial.seed, chosen, fingerprints, world_size], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()[:12]
    keys = sorted((chosen["norm"] | trial.config.norm.args).items())
    own = [f"{key}{value:g}" for key, value in keys if isinstance(value, int | float)]
    return f"{slug('-'.join([trial.arm, *own]))}-seed{trial.seed}-{digest}"


def default_folder(study: Study) -> Path:
    return Path("runs", slug(study.name))


def _chosen(config: Json) -> Json:
    """The settings that are not at their defaults, which keys added later will not disturb."""
    return {
        table: {
            key: value
            for key, value in config[table].items()
            if value != defaults[key] and (table, key) not in _NOT_IDENTITY
        }
        for table, defaults in _DEFAULTS.items()
    }
