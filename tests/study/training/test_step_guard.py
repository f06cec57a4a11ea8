"""The key `step_guard`, against faults in the targets."""

import pytest

from tests.study import own
from trimnorm.study.training.signals import Stopped
from trimnorm.study.training.trainer import Trainer

GUARDED = "arms.guarded={norm = 'stock', step_guard = true}"
FAULTS = "data.corrupt_fraction=0.05"


def test_on_sound_data_the_weights_are_the_control_s(tmp_path):
    _, (control, guarded) = own.sweep(tmp_path, GUARDED)
    assert guarded.weights_sha256 == control.weights_sha256
    counts = {"steps": 4, "clipped": 0, "skipped": 0, "dropped_targets": 0}
    assert guarded.history[-1]["step_guard"] == counts


@pytest.mark.parametrize("kind", ["nan_target", "sentinel_target"])
def test_it_trains_through_bad_targets_as_if_they_were_removed(tmp_path, kind):
    removed = "arms.removed={norm = 'stock', drop_corrupted = true}"
    overrides = FAULTS, f"data.corrupt_kind={kind}", "train.epochs=", "train.steps=40"
    _, (control, guarded, best) = own.sweep(tmp_path, GUARDED, removed, *overrides)
    assert (control.metrics["r2"] or 0) <= 0
    assert guarded.metrics["r2"] > best.metrics["r2"] - 2 > 90
    assert guarded.history[-1]["step_guard"]["dropped_targets"] == 3


def test_a_run_that_is_never_finite_diverges(tmp_path):
    faults = "data.corrupt_fraction=1", "data.corrupt_kind=nan_target", "train.eval_every=0"
    _, (trial,) = own.sweep(tmp_path, "train.step_guard=true", *faults, "train.epochs=500")
    assert trial.status == "diverged"
    assert 100 <= trial.steps <= 120


@pytest.mark.parametrize("extra", ["train.update_bn=true", "train.precision=bfloat16"])
def test_it_resumes_to_the_same_bits_and_counts(tmp_path, monkeypatch, extra):
    overrides = "train.step_guard=true", "train.epochs=5", extra
    overrides += "data.corrupt_fraction=0.02", "data.corrupt_kind=nan"
    (unbroken_folder := tmp_path / "unbroken").mkdir()
    _, (unbroken,) = own.sweep(unbroken_folder, *overrides)
    assert sum(line.get("step_guard", {}).get("skipped", 0) for line in unbroken.history)
    take_step, stops = Trainer.take_step, [8, 12, 16]

    def stopping(trainer, batch, step):
        if step in stops:
            stops.remove(step)
            raise Stopped
        return take_step(trainer, batch, step)

    monkeypatch.setattr(Trainer, "take_step", stopping)
    for _ in range(4):
        _, (resumed,) = own.sweep(tmp_path, *overrides)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.history == unbroken.history
