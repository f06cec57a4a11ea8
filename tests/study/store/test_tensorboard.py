import pytest

from tests.study import own
from tests.study.studies import FAULTY, train
from trimnorm.study.store import tensorboard
from trimnorm.study.training.trainer import Trainer

events = pytest.importorskip("tensorboard.backend.event_processing.event_file_loader")


def steps(out, tag):
    """As they stand in the files, before TensorBoard drops any that it takes for stale."""
    files = sorted(out.glob("tensorboard/*/events.*"))
    written = (event for file in files for event in events.EventFileLoader(str(file)).Load())
    return [event.step for event in written for value in event.summary.value if value.tag == tag]


def test_each_step_is_on_disk_before_the_next_is_taken(tmp_path, monkeypatch):
    seen, take_step = [], Trainer.take_step

    def looking(*arguments):
        seen.append(steps(tmp_path / "out", "train/loss"))
        return take_step(*arguments)

    monkeypatch.setattr(Trainer, "take_step", looking)
    own.sweep(tmp_path, own.WORST, tensorboard=True)
    assert seen == [list(range(1, step + 1)) for step in range(8)]
    assert steps(tmp_path / "out", "eval/worst") == [4, 8]


def test_steps_lost_in_a_crash_do_not_show_twice(tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    tensorboard.begin(tmp_path / "out", [])
    monkeypatch.setenv("FAULT", "raise@7")  # the checkpoint is of step 4
    train(tmp_path, *FAULTY)
    assert steps(tmp_path / "out", "train/loss") == [1, 2, 3, 4, 5, 6]
    monkeypatch.delenv("FAULT")
    train(tmp_path, *FAULTY)
    assert steps(tmp_path / "out", "train/loss") == [1, 2, 3, 4, 5, 6, 7, 8]


def test_trials_that_are_done_get_their_events_once(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    own.sweep(tmp_path)
    assert not (tmp_path / "out" / "tensorboard").exists()
    for _ in range(2):
        _, (trial,) = own.sweep(tmp_path, tensorboard=True)
    assert steps(tmp_path / "out", "eval/mae") == [4, 8]
    run = EventAccumulator(str(tmp_path / "out" / "tensorboard" / trial.folder)).Reload()
    assert run.Scalars("eval/val_loss")[-1].value == pytest.approx(trial.metrics["val_loss"])
