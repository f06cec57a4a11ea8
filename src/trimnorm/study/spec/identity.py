"""Decide which stored trial, if any, is the same as a planned one, and name the new ones' folders.

Two trials are the same if their arm, seed, settings and sources are: the digests of their data,
weights and code. Every setting counts by its value, so no identity depends on a default.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from trimnorm.common.code_digest import Code, digest_code
from trimnorm.common.fingerprints import Fingerprint, combine, digest_file
from trimnorm.common.names import slug
from trimnorm.common.user_code import UserFunction, describe_error, is_reference
from trimnorm.datasets import DataConfig, data_task, find_source, fingerprint_data
from trimnorm.errors import UserError
from trimnorm.models import ModelConfig, check_model, weights_files
from trimnorm.study.arms.norms import norm_of
from trimnorm.study.schema import DEFAULTS, Json, NormConfig
from trimnorm.study.spec.plan import Study
from trimnorm.study.store.records import TRIAL_FILE, Trial, read_defaults, read_trial

# Counted up whenever a remedy would give other results, so that two methods are never pooled.
_METHODS = {"guard": "2", "step_guard": "1", "compress": "1"}


@dataclass(frozen=True)
class Assignment:
    """A study's trials with their folders, and what was learnt in finding those.

    Attributes:
        defaults: those that the study's folder began with.
        codes: the user's functions.
        doubts: for a trial's folder, why a change to its sources may have gone unnoticed.
        unrecorded: the stored trials of an earlier release that have no digests yet.
    """

    trials: list[Trial]
    defaults: dict[str, float]
    codes: list[Code]
    doubts: dict[str, str]
    unrecorded: list[Trial]


def assign_folders(study: Study, folder: Path | None = None, world_size: int = 1) -> Assignment:
    """Digest each trial's sources, which runs the user's code, and find or name its folder.

    Args:
        study: as `plan_study` gives it.
        folder: the study's folder, which is only read. Without one, every trial is new.
        world_size: the number of processes that share each trial.
    """
    from trimnorm.migrations.studies import ReleasedTrials

    defaults = read_defaults(folder) if folder else DEFAULTS
    sources = _Sources(study.base, world_size)
    present = {path.name for path in folder.glob("*")} if folder else set()
    stored: dict[str, str] | None = None
    released = ReleasedTrials(folder or Path(), present)
    names: dict[str, str] = {}  # by identity: arms that override a varied key can share a trial
    trials, doubts, unrecorded = [], {}, []
    for planned in study.trials:
        unset = {key: value for key, value in defaults.items() if key not in planned.settings}
        config = replace(planned.config, norm=replace(planned.config.norm, **unset))  # type: ignore[arg-type]
        trial, doubt = sources.add_to(replace(planned, config=config))
        identity = identity_of(trial)
        if identity not in names:
            names[identity] = name = folder_name(trial)
            if folder and name not in present:
                stored = _stored_identities(folder) if stored is None else stored
                if identity in stored:
                    names[identity] = stored[identity]
                elif found := released.find(trial, _deciding_settings(trial)):
                    names[identity], doubt = found[0], found[1] or doubt
                    unrecorded.append(replace(trial, folder=found[0]))
        trials.append(replace(trial, folder=names[identity]))
        if doubt:
            doubts[names[identity]] = doubt
    return Assignment(trials, defaults, list(sources.codes.values()), doubts, unrecorded)


def identity_of(trial: Trial) -> str:
    """Digest all that decides a trial's result."""
    parts = trial.arm, trial.seed, _deciding_settings(trial), trial.metric_functions, trial.sources
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def folder_name(trial: Trial) -> str:
    """Name a new trial's folder, such as filtered-threshold2-seed0-da288c517d94."""
    norm = _deciding_settings(trial)["norm"]
    chosen = {k: v for k, v in norm.items() if v != getattr(NormConfig, k, None)}
    numbers = sorted((chosen | trial.config.norm.args).items())
    words = [f"{key}{value:g}" for key, value in numbers if isinstance(value, int | float)]
    return f"{slug('-'.join([trial.arm, *words]))}-seed{trial.seed}-{identity_of(trial)[:12]}"


def digest_weights(model: ModelConfig, base: Path) -> str:
    """Digest the files that a model's weights come from; "" if there are none."""
    files = weights_files(model, base)
    return combine(*map(digest_file, files)) if files else ""


def _deciding_settings(trial: Trial) -> dict[str, Json]:
    """Return a trial's settings by table, less those that cannot change its result."""
    tables = {name: dict(vars(table)) for name, table in vars(trial.config).items()}
    data, norm = tables["data"], trial.config.norm
    for key in "path", "workers", "download":  # the data's digest stands for its place
        del data[key]
    if not data["corrupt_fraction"]:  # so that a list of kinds shares its clean trials
        del data["corrupt_kind"]
    tables["norm"] = {key: getattr(norm, key) for key in ("norm", *norm_of(norm.norm).keys)}
    return tables


def _stored_identities(folder: Path) -> dict[str, str]:
    """Return the name of each trial's folder by the identity in its record."""
    names = {}
    for path in sorted(folder.glob(f"*/{TRIAL_FILE}")):
        with suppress(UserError, KeyError):  # a damaged record matters only if its trial is planned
            record = read_trial(path.parent)
            if record.folder == path.parent.name:  # a folder is renamed to set it aside
                names[identity_of(record)] = record.folder
    return names


class _Sources:
    """Digests each function, data set and set of weights of a study once."""

    def __init__(self, base: Path, world_size: int) -> None:
        self.base, self.world_size = base, world_size
        self.codes: dict[str, Code] = {}
        self._data: dict[str, Fingerprint] = {}
        self._weights: dict[str, str] = {}

    def add_to(self, trial: Trial) -> tuple[Trial, str | None]:
        """Return the trial with its sources and files, and any doubt about its data's digest."""
        data, model, train = trial.config.data, trial.config.model, trial.config.train
        if (pair := repr((data.uncorrupted(), model))) not in self._weights:
            find_source(data, self.base)
            check_model(model, self.base, data_task(data, self.base))
            self._weights[pair] = digest_weights(model, self.base)

        references = {
            "data.name": data.name,
            "model.name": model.name,
            "model.loss": model.loss,
            f"arms.{trial.arm}.norm": trial.config.norm.norm,
        } | {f"metrics.{name}.function": given for name, given in trial.metric_functions.items()}
        codes = {}
        for key, reference in references.items():
            if reference and is_reference(reference):
                if reference not in self.codes:
                    self.codes[reference] = digest_code(UserFunction(key, reference, self.base))
                codes[key] = self.codes[reference]

        fingerprint = self._fingerprint(data.uncorrupted())
        sources = {"data": fingerprint.digest, "weights": self._weights[pair]}
        sources |= {key: code.digest for key, code in codes.items()}
        sources |= {key: method for key, method in _METHODS.items() if getattr(train, key)}
        sources["processes"] = str(self.world_size)
        files = {str(file.path): file.digest for code in codes.values() for file in code.files}
        return replace(trial, sources=sources, files=files), fingerprint.doubt

    def _fingerprint(self, data: DataConfig) -> Fingerprint:
        if repr(data) not in self._data:
            try:
                self._data[repr(data)] = fingerprint_data(data, self.base)
            except UserError:
                raise
            except Exception as error:
                if not is_reference(data.name or ""):
                    raise
                raise UserError(
                    f'data.name "{data.name}" raised {describe_error(error)}'
                ) from error
        return self._data[repr(data)]
