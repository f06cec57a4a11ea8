"""The table of the settings that applied to a study's trials, and of what they ran on."""

from collections.abc import Iterable
from dataclasses import fields

from trimnorm.common.tables import Cell, Table
from trimnorm.common.user_code import is_reference
from trimnorm.models.building import CLASSIFIERS
from trimnorm.study.arms.norms import norm_of
from trimnorm.study.reporting.results import Summary, gather
from trimnorm.study.schema import (
    SHARED,
    TABLES,
    UNROUNDED,
    Json,
    flattened,
    write_settings,
    write_value,
)
from trimnorm.study.store.records import TrialRecord

Values = dict[str, list[str]]  # all that each key took

_OFF = {
    key.name: "false" for table in TABLES.values() for key in fields(table) if key.default is False
} | {"corrupt_fraction": "0", "clip_norm": "0", "compress": "0", "activation_format": UNROUNDED}


def setup(summary: Summary) -> Table:
    """Tabulate what the arms share, then what sets each apart."""
    trials = summary.study.trials
    arms = {alike[0].arm: alike for alike in gather(trials, lambda trial: trial.arm)}
    own = {}
    for arm, alike in arms.items():
        norms = [trial.config.norm for trial in alike]
        own[arm] = _values(
            {k: getattr(n, k) for k in ("norm", *norm_of(n.norm).keys)} for n in norms
        )
    parts: list[tuple[str, Values]] = []
    for name in SHARED:
        tables = {arm: _values(_applied(t, name) for t in alike) for arm, alike in arms.items()}
        first, *rest = tables.values()
        shared = {key: seen for key, seen in first.items() if all(t.get(key) == seen for t in rest)}
        parts.append((f"[{name}]", shared))
        prefix = "model." * (name == "model")
        for arm, table in tables.items():
            own[arm] |= {prefix + key: seen for key, seen in table.items() if key not in shared}
    parts += [(f"[arms.{arm}]", values) for arm, values in own.items()]
    for name, metric in summary.study.metrics.items():
        parts.append((f"[metrics.{name}]", _values([vars(metric)])))
    parts.append(("Verdict", _values([{"judge_by": summary.study.judge_by}])))
    parts.append(("Ran on", _values(t.environment | {"backend": t.backend} for t in trials)))
    rows = []
    for name, values in parts:  # less what is switched off throughout
        if on := {key: " | ".join(seen) for key, seen in values.items() if seen != [_OFF.get(key)]}:
            rows.append([Cell(name), Cell(write_settings(on))])
    rows.append([Cell("Seeds"), Cell(", ".join(map(str, summary.seeds)))])
    return Table("", [Cell("Part"), Cell("Settings")], rows)


def _applied(trial: TrialRecord, table: str) -> Json:
    """One table of the trial's, less the keys that nothing read."""
    data, model, train = trial.config.data, trial.config.model, trial.config.train
    corrupted = data.corrupt_fraction > 0
    applies = {
        "augment": not is_reference(data.name or ""),
        "corrupt_kind": corrupted,
        "corrupt_scale": corrupted and data.corrupt_kind == "scaled",
        "width": model.name in CLASSIFIERS and "width" in CLASSIFIERS[model.name][1],
        "decay_at": train.schedule == "step",
        "drop_corrupted": corrupted,
        "clip_inputs": corrupted,
        "round_before_affine": train.rounds,
        "round_gradients": train.rounds,
        "calibration_batches": model.pretrained or train.update_bn,
        "tf32": trial.environment.get("device", "cpu") != "cpu",
        "sync_norm": trial.environment.get("world_size", 1) > 1,
    }
    values = vars(getattr(trial.config, table))
    return {key: value for key, value in values.items() if applies.get(key, True)}


def _values(tables: Iterable[Json]) -> Values:
    seen: dict[str, dict[str, None]] = {}
    for table in tables:
        for name, item in flattened(table).items():
            if item not in (None, []):
                seen.setdefault(name, {})[write_value(item)] = None
    return {key: list(values) for key, values in seen.items()}
