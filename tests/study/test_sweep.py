import json
import shutil

import pytest
from rich.console import Console

from tests.datasets.files import write_image_folders
from tests.study.studies import FAULTY, plan, summarised, sweep
from trimnorm.errors import UserError
from trimnorm.study.dry_run import print_plan
from trimnorm.study.sweep import Options
from trimnorm.study.training.trainer import Trainer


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


def test_no_summary_outlives_its_plan_even_while_the_next_sweep_trains(tmp_path, monkeypatch):
    sweep(tmp_path)
    seen, take_step = [], Trainer.take_step

    def looking(*arguments):
        seen.append(summarised(tmp_path / "out"))
        return take_step(*arguments)

    monkeypatch.setattr(Trainer, "take_step", looking)
    sweep(tmp_path, "train.lr=0.2")
    assert seen[0] == []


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


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (("model.name=faulty:without_norms", "arms.ours.norm=filtered"), "this one has none"),
        (("model.args=[{}, {crush = true}]",), "crush"),
    ],
)
def test_a_mistake_in_a_later_trial_s_model_is_refused_before_training(tmp_path, mistake, message):
    with pytest.raises(UserError, match=message):
        sweep(tmp_path, *FAULTY, *mistake)
    assert not list(tmp_path.glob("out/*/metrics.jsonl"))


def test_a_folder_with_one_class_is_refused_as_such(tmp_path):
    write_image_folders(tmp_path / "photos", 8)
    for other in tmp_path.glob("photos/*/[bc]*"):
        shutil.rmtree(other)
    with pytest.raises(UserError, match="only one class"):
        sweep(tmp_path, "data.name=", f"data.path={tmp_path / 'photos'}")


def test_a_diagnostic_with_nothing_to_measure_says_so(tmp_path):
    code, printed, _ = sweep(tmp_path, "train.diagnostics=[gamma]", "arms.bare.norm=none")
    assert code == 0
    assert '"gamma" measured nothing in arms.bare, whose model has no norm with a γ' in printed
    assert "nothing in arms.control" not in printed


def test_another_program_s_summary_is_not_replaced(tmp_path):
    theirs = tmp_path / "out" / "summary.csv"
    theirs.parent.mkdir()
    theirs.write_text("a year of results")
    with pytest.raises(UserError, match="not a study's folder"):
        sweep(tmp_path)
    assert list(theirs.parent.iterdir()) == [theirs]
    assert theirs.read_text() == "a year of results"


def test_a_moved_folder_that_lost_its_plan_trains_nothing(tmp_path):
    _, _, before = sweep(tmp_path)
    (tmp_path / "out").rename(tmp_path / "moved").joinpath("study.json").unlink()
    _, printed, after = sweep(tmp_path, out="moved")
    assert "0 of 1 trials to run" in printed
    assert after == before


def test_a_finished_trial_s_lost_curves_come_back_from_its_checkpoint(tmp_path):
    sweep(tmp_path)
    (path,) = tmp_path.glob("out/*/metrics.jsonl")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    sweep(tmp_path)
    assert path.read_bytes() == whole

    path.write_text("{}\n")
    with pytest.raises(UserError, match="delete it"):
        sweep(tmp_path)
    path.unlink()
    sweep(tmp_path)
    assert path.read_bytes() == whole


def test_an_arm_that_overrides_a_varied_key_is_listed_with_its_own_value(tmp_path, capsys):
    printed = dry_run(tmp_path, capsys, "train.lr=[0.1, 0.2]", "arms.control.lr=0.3")
    assert printed.startswith("0  control, lr=0.3, seed 0\n")


def test_a_folder_from_a_newer_release_is_refused_and_left_alone(tmp_path):
    stored = tmp_path / "out" / "study.json"
    stored.parent.mkdir()
    stored.write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="upgrade trimnorm"):
        sweep(tmp_path)
    assert json.loads(stored.read_text()) == {"format_version": 99}


def test_a_dry_run_lists_and_estimates_but_writes_nothing(tmp_path, capsys):
    printed = dry_run(tmp_path, capsys, "seeds=[3, 4]", "train.epochs=1000000000")
    assert printed.startswith("0  control, seed 3\n1  control, seed 4\n")
    assert " days, one trial at a time" in printed
    assert not (tmp_path / "out").exists()


def test_a_dry_run_without_the_data_still_lists(tmp_path, capsys):
    printed = dry_run(tmp_path, capsys, "data.name=cifar10", f"data.path={tmp_path}")
    assert "0  control, seed 0" in printed
    assert "cifar10 is not in" in printed
