import io
from contextlib import redirect_stdout

import pytest
from rich.console import Console

from trimnorm.cli.presets import presets
from trimnorm.study.dry_run import print_plan
from trimnorm.study.presets import list_presets, preset_names, preset_text
from trimnorm.study.spec.identity import assign_folders
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source
from trimnorm.study.store.records import load_trial
from trimnorm.study.sweep import Options
from trimnorm.study.training.optimizers import lr_factor
from trimnorm.study.training.trial import run_trial

EMBEDDED = [name for name in preset_names() if "fashion-mnist-small" in preset_text(name)]


def preset(name, *overrides):
    return plan_study(read_source(name, overrides))


def test_every_full_preset_has_a_small_form_and_a_line_in_the_list():
    full = [name for name in preset_names()[1:] if not name.endswith("-small")]
    expected = ["quickstart", *(form for name in full for form in (name, f"{name}-small"))]
    assert [line.split()[0] for line in list_presets().splitlines()] == expected


@pytest.mark.parametrize("name", EMBEDDED)
def test_a_preset_on_the_embedded_data_takes_a_step(tmp_path, name):
    study = preset(name, "train.steps=1", "data.train_limit=20", "data.val_limit=10")
    trial = assign_folders(study).trials[-1]
    assert run_trial(tmp_path, trial, device="cpu") == "finished", load_trial(tmp_path, trial).error


@pytest.mark.parametrize("name", [name for name in preset_names() if name not in EMBEDDED])
def test_a_preset_on_other_data_is_valid_and_asks_for_that_data(tmp_path, capsys, name):
    print_plan(preset(name, f"data.path={tmp_path / 'absent'}"), Options(), Console())
    assert "the data is not here yet" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["sigma", "sigma-fine", "coco"])
def test_each_of_a_paper_s_figures_belongs_to_one_arm(name):
    study = preset(name, "seeds=[0]")
    ranked = [entry for ranking in study.paper["rankings"] for entry in ranking["order"]]
    for entry in study.paper["figures"] + ranked:
        (trial,) = (
            trial
            for trial in study.trials
            if trial.arm == entry["arm"] and entry["settings"].items() <= trial.settings.items()
        )
        train = trial.config.train
        assert entry.get("step") in (None, train.steps, *train.eval_at)


def test_a_preset_that_is_redirected_to_a_file_is_utf_8_in_any_encoding():
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as stdout:
        presets("sigma")
    assert stdout.buffer.getvalue().decode() == preset_text("sigma")


def test_a_changed_preset_says_so_beside_the_paper_s_figures():
    assert "changed train.epochs" in preset("sigma", "train.epochs=1").paper["note"]
    assert "changed" not in preset("sigma", "data.path=somewhere").paper["note"]


def test_coco_decays_where_the_3x_schedule_does():
    train = preset("coco").trials[0].config.train
    factors = [lr_factor(train, step, train.steps) for step in (209_999, 210_000, 249_999, 250_000)]
    assert factors == pytest.approx([1, 0.1, 0.1, 0.01])
