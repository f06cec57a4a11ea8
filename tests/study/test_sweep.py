import json

import pytest
from rich.console import Console

from tests.study.studies import FAULTY, plan, sweep
from trimnorm.errors import UserError
from trimnorm.study.dry_run import print_plan
from trimnorm.study.records import load_study
from trimnorm.study.sweep import Options


def checkpoints(tmp_path):
    return {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/*/checkpoint.pt")}


def dry_run(tmp_path, capsys, *overrides):
    capsys.readouterr()
    print_plan(plan(tmp_path, *overrides), Options(tmp_path / "out", device="cpu"), Console())
    return capsys.readouterr().out


def test_adding_an_arm_and_a_seed_runs_only_what_is_new(tmp_path):
    _, _, first = sweep(tmp_path)
    before = checkpoints(tmp_path)
    code, printed, trials = sweep(tmp_path, "seeds=[0, 1]", "arms.[b]:x:.norm=group")
    assert code == 0
    assert "3 of 4 trials to run" in printed
    assert "[b]:x:, seed 1: train_loss" in printed
    assert before.items() <= checkpoints(tmp_path).items()
    assert [trial["status"] for trial in trials] == ["finished"] * 4
    assert trials[0] == first[0]


def test_a_changed_setting_neither_reuses_nor_overwrites_a_result(tmp_path):
    _, _, (old,) = sweep(tmp_path)
    _, printed, (new,) = sweep(tmp_path, "train.lr=0.2")
    assert "They are kept" in printed
    assert new["weights_sha256"] != old["weights_sha256"]
    _, printed, (again,) = sweep(tmp_path)
    assert "0 of 1 trials to run" in printed
    assert again == old


def test_the_rest_go_on_after_a_crash_and_a_divergence(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULT", "raise@6")
    arms = (
        "arms.wild.norm=none",
        "arms.wild.lr=1e30",
        "arms.short.norm=stock",
        "arms.short.steps=2",
    )
    code, printed, trials = sweep(tmp_path, *FAULTY, *arms)
    assert [trial["status"] for trial in trials] == ["failed", "diverged", "finished"]
    assert code == 1
    assert "a planted fault" in printed


def test_a_trial_index_runs_that_trial_alone(tmp_path):
    _, _, trials = sweep(tmp_path, "seeds=[5, 6, 7]", trial_index=1)
    assert [trial["seed"] for trial in trials] == [6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trial_index": 1}, "from 0 to 0"),
        ({"trial_index": -1}, "from 0 to 0"),
        ({"device": "gpu"}, "auto, cpu, cuda"),
        ({"device": "cuda:99"}, "torch sees"),
        ({"address": "auto"}, "add --executor ray"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        sweep(tmp_path, **options)
    assert not (tmp_path / "out").exists()


def test_a_wrong_model_late_in_a_list_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(UserError, match='did you mean "resnet18"'):
        sweep(tmp_path, "model.name=[small-cnn, resnet_18]")
    assert not (tmp_path / "out").exists()


def test_a_folder_from_a_newer_release_is_refused_and_left_alone(tmp_path):
    stored = tmp_path / "out" / "study.json"
    stored.parent.mkdir()
    stored.write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="upgrade trimnorm"):
        sweep(tmp_path)
    assert json.loads(stored.read_text()) == {"format_version": 2}


def test_tensorboard_gets_each_step_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for _ in range(2):
        sweep(tmp_path, tensorboard=True)
    (trial,) = load_study(tmp_path / "out").trials
    run = events.EventAccumulator(str(tmp_path / "out" / "tensorboard" / trial.folder)).Reload()
    assert [event.step for event in run.Scalars("eval/top1")] == [4, 8]
    assert run.Scalars("eval/val_loss")[-1].value == pytest.approx(trial.metrics["val_loss"])


def test_a_dry_run_lists_and_estimates_but_writes_nothing(tmp_path, capsys):
    printed = dry_run(tmp_path, capsys, "seeds=[3, 4]", "train.epochs=1000000000")
    assert printed.startswith("0  control, seed 3\n1  control, seed 4\n")
    assert " days, one trial at a time" in printed
    assert not (tmp_path / "out").exists()


def test_a_dry_run_without_the_data_still_lists(tmp_path, capsys):
    printed = dry_run(tmp_path, capsys, "data.name=cifar10", f"data.path={tmp_path}")
    assert "0  control, seed 0" in printed
    assert "cifar10 is not in" in printed
