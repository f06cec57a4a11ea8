"""Open the study folders of version 0.1, whose files have `format_version` 1.

Its records do not hold the digests of their code and data: those went into the hash that ends a
trial's folder name. So a trial is recognised by computing that name as 0.1 did. Today's digests
are then stored beside it, and from there on it is matched by its record like any other.
"""

import hashlib
import json
import math
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from torch import Tensor, nn

from trimnorm.common.devices import choose_device
from trimnorm.common.files import write_file
from trimnorm.common.fingerprints import combine, digest_file
from trimnorm.common.names import slug
from trimnorm.common.replica import Replica
from trimnorm.common.user_code import UserFunction, is_reference
from trimnorm.datasets import load_data
from trimnorm.datasets.workers import workers_kept
from trimnorm.guards.samples import SampleGuard
from trimnorm.migrations.data_fingerprints import released_fingerprint
from trimnorm.migrations.studies_functions import released_digest
from trimnorm.models import weights_files
from trimnorm.study.schema import Json
from trimnorm.study.store.checkpoint import load_checkpoint
from trimnorm.study.store.history import read_history
from trimnorm.study.store.records import METRICS_FILE, TRIAL_FILE, Trial
from trimnorm.study.training.runtime import repeatable
from trimnorm.study.training.trainer import Trainer

_SOURCES_FILE = ".sources.json"
_GUARD_PREFIX = "trimnorm_input.guard."
DEFAULTS = {"variance_floor": 0.0}  # those that have changed since

# A folder's name left out every key that had its default. Any default not listed was false, zero,
# empty or None, as is that of every key that was added later.
_DEFAULTS_IN_NAMES: dict[str, Json] = {
    "data": {"augment": True, "corrupt_kind": "scaled", "corrupt_scale": 100.0},
    "model": {"name": "small-cnn", "width": 1.0},
    "train": {
        "batch_size": 64,
        "optimizer": "sgd",
        "lr": 0.05,
        "momentum": 0.9,
        "schedule": "cosine",
        "decay_at": [0.5, 0.75],
        "precision": "float32",
        "activation_format": "none",
        "eval_every": 1,
        "calibration_batches": 16,
    },
    "norm": {"threshold": 4.0, "target_std": 1.0, "groups": 32},
}


def upgrade_record(stored: Json, path: Path) -> Json:
    """Return what a study.json or a trial.json of 0.1 would hold today."""
    if path.name != TRIAL_FILE:
        return stored | {"defaults": DEFAULTS}
    upgraded = {key: value for key, value in stored.items() if key != "imports"}
    if (sources := path.with_name(_SOURCES_FILE)).exists():
        upgraded["sources"] = json.loads(sources.read_bytes())
    return upgraded


def defaults_of_trials(folder: Path) -> dict[str, float] | None:
    """Return the defaults of 0.1 if it ran any trial in a folder that has lost its study.json."""
    for path in folder.glob(f"*/{TRIAL_FILE}"):
        with suppress(OSError, ValueError, KeyError, TypeError):  # its loader names the damage
            if json.loads(path.read_bytes())["format_version"] == 1:
                return DEFAULTS
    return DEFAULTS if any(folder.glob(f"*/{_SOURCES_FILE}")) else None


def upgrade_checkpoint(state: Json) -> Json:
    """Return what a checkpoint of 0.1 would hold today."""
    if state["preprocessing"]:  # the first release read deep grey images by their high byte
        state["preprocessing"].setdefault("levels", (0, 65536))
    return state


def upgrade_weights(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Move a guard's keys in a checkpoint of 0.1 to where the model has its guard today."""
    for name, module in model.named_modules():
        if isinstance(module, SampleGuard) and name.rpartition(".")[2] == "sample_guard":
            for key in [key for key in weights if key.startswith(_GUARD_PREFIX)]:
                weights[f"{name}.{key.removeprefix(_GUARD_PREFIX)}"] = weights.pop(key)
    return weights


class ReleasedTrials:
    """The trials that 0.1 left in a study's folder."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder
        self._starts = {name.rpartition("-")[0] for name in names}
        self._digests: dict[str, str] = {}

    def find(self, trial: Trial, settings: Json) -> tuple[str, str | None] | None:
        """Find where 0.1 ran this trial on the same code and data, if it did.

        Args:
            trial: as planned today.
            settings: by table, less those that cannot change a result.

        Returns:
            The name of its folder, and why 0.1's record may hide a change, if it may.
        """
        config, base = trial.config, Path(trial.base)
        if config.train.guard:  # the guard's method has changed
            return None
        chosen = {
            table: {
                k: v for k, v in settings[table].items() if (v != usual[k] if k in usual else v)
            }
            for table, usual in _DEFAULTS_IN_NAMES.items()
        }
        numbers = sorted((chosen["norm"] | config.norm.args).items())
        words = [f"{key}{value:g}" for key, value in numbers if isinstance(value, int | float)]
        start = f"{slug('-'.join([trial.arm, *words]))}-seed{trial.seed}"
        if start not in self._starts:
            return None
        processes = int(trial.sources["processes"])
        identity = [trial.arm, trial.seed, chosen, self._fingerprints(trial), processes]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        found = self.folder / f"{start}-{digest[:12]}"
        if not found.is_dir():
            return None
        if (found / _SOURCES_FILE).exists():
            same = (found / _SOURCES_FILE).read_text(encoding="utf-8") == _as_text(trial.sources)
            return (found.name, None) if same else None

        imports = None  # which the first release did not record
        with suppress(OSError, ValueError, AttributeError):  # its loader names the damage
            imports = json.loads((found / TRIAL_FILE).read_bytes()).get("imports")
        for name, then in (imports or {}).items():
            if not (base / name).is_file() or digest_file(base / name) != then:
                return None

        doubt = None
        if is_reference(config.data.name or ""):
            if processes == 1 and not _repeats(trial, found):
                return None
            doubt = "version 0.1 did not record what a data function yields"
        elif config.data.name is None:
            # The same deep grey files can make other inputs now.
            now = load_data(config.data, base).preprocessing
            checkpoint = load_checkpoint(found) if now and now.levels else None
            if now and checkpoint and checkpoint["preprocessing"]["levels"] != now.levels:
                return None
            doubt = "version 0.1 compared the contents of at most 1,000 files in a folder"
        elif imports is None and trial.files:
            doubt = "the first release did not record the modules that your functions import"
        return found.name, doubt

    def _fingerprints(self, trial: Trial) -> list[str]:
        config, base, digests = trial.config, Path(trial.base), self._digests

        def code(*references: str | None) -> list[str]:
            own = [reference for reference in references if reference and is_reference(reference)]
            for reference in set(own) - digests.keys():
                function = UserFunction("function", reference, base)
                if function.given is None:
                    digests[reference] = digest_file(function.source)
                else:
                    digests[reference] = released_digest(function.given)
            return [digests[reference] for reference in own]

        if (data := repr(config.data.uncorrupted())) not in digests:
            digests[data] = released_fingerprint(config.data, base, *code(config.data.name))
        if (model := repr(config.model)) not in digests:
            parts = [*map(digest_file, weights_files(config.model, base))]
            parts += code(config.model.loss, config.model.name)
            digests[model] = combine(*parts) if parts else ""
        metrics = [f"{name} {at} {code(at)[0]}" for name, at in trial.metric_functions.items()]
        return [digests[data], digests[model], *code(config.norm.norm), *sorted(metrics)]


def record_sources(folder: Path, trials: Iterable[Trial]) -> None:
    """Store today's digests beside trials of 0.1, whose own files stay as they are."""
    for trial in trials:
        write_file(folder / trial.folder / _SOURCES_FILE, _as_text(trial.sources))


def _as_text(sources: dict[str, str]) -> str:
    return json.dumps(sources, indent=1, sort_keys=True) + "\n"


def _repeats(trial: Trial, trial_folder: Path) -> bool:
    """Return whether today's data gives a trial's first logged loss, and its last evaluation."""
    lines = read_history(trial_folder / METRICS_FILE)
    first = next((line for line in lines if line["kind"] == "train"), None)
    if first is None or first["loss"] is None:
        return False
    device, train = choose_device("auto"), trial.config.train
    with repeatable(device, threads=None, tf32=train.tf32), workers_kept():
        trainer = Trainer(trial, Replica(device))
        with closing(trainer.batches(0)) as batches:
            losses = [
                trainer.take_step(next(batches), step).item() for step in range(first["step"])
            ]
        pairs = [(sum(losses) / len(losses), first["loss"])]
        if checkpoint := load_checkpoint(trial_folder):
            last = checkpoint["journal"]["lines"][-1:]
            if (
                last
                and last[0].get("val_loss")
                and last[0]["step"] == checkpoint["journal"]["step"]
            ):
                trainer.load_state(checkpoint)
                pairs.append((trainer.evaluate()["val_loss"], last[0]["val_loss"]))
    return all(math.isclose(now, then, rel_tol=1e-4) for now, then in pairs)
