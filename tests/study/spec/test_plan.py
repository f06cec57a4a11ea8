import re

import pytest

from tests.study.studies import TINY, plan, write_study
from trimnorm.errors import UserError
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source


def test_a_list_in_an_arm_makes_one_arm_per_value(tmp_path):
    study = plan(tmp_path, "seeds=[0, 1]", "arms.f.norm=filtered", "arms.f.threshold=[2, 4]")
    assert [(t.label, t.seed) for t in study.trials] == [
        (label, seed) for label in ("control", "f threshold=2", "f threshold=4") for seed in (0, 1)
    ]
    assert study.trials[-1].arm == "f"
    assert study.trials[-1].settings == {"norm": "filtered", "threshold": 4}


def test_a_list_in_a_shared_table_repeats_every_arm(tmp_path):
    study = plan(tmp_path, "train.batch_size=[8, 16]", "arms.g.norm=group")
    assert [(t.arm, t.condition, t.config.train.batch_size) for t in study.trials] == [
        (arm, {"batch_size": size}, size) for size in (8, 16) for arm in ("control", "g")
    ]
    assert study.trials[0].settings == {"batch_size": 8, "norm": "stock"}


def test_a_key_of_two_tables_is_named_with_its_table(tmp_path):
    study = plan(tmp_path, "model.name=[small-cnn, resnet18]")
    assert study.trials[1].condition == {"model.name": "resnet18"}


def test_an_arm_overrides_a_train_key_for_itself_only(tmp_path):
    control, slow = plan(tmp_path, "train.lr=0.3", "arms.s.norm=stock", "arms.s.lr=0.01").trials
    assert (control.config.train.lr, slow.config.train.lr) == (0.3, 0.01)


def test_a_key_that_takes_a_list_is_varied_only_by_a_list_of_lists(tmp_path):
    assert len(plan(tmp_path, "train.eval_at=[1, 2]").trials) == 1
    varied = plan(tmp_path, "train.eval_at=[[1, 2], [3]]").trials
    assert [t.config.train.eval_at for t in varied] == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=1", 'train.epoch; did you mean "epochs"'),
        ("trian.epochs=1", 'trian; did you mean "train"'),
        ("data.batch_size=8", "batch_size belongs in [train]"),
        ("train.seeds=[1]", "seeds belongs at the top of the file"),
        ("arms.control.treshold=2", 'did you mean "threshold"'),
        ("arms.control.norm=filterd", 'did you mean "filtered"'),
        ("arms.control.threshold=2", 'threshold would be ignored by norm = "stock"'),
        ("arms.other.lr=0.1", "arms.other has no norm"),
        ("arms.control=", "has no arms"),
        ("arms.norm=stock", "arms.norm must be a table"),
        ("train.optimizer=adam", 'did you mean "adamw"'),
        ('train.epochs="2"', "train.epochs must be of type integer, got '2'"),
        ("train.epochs=1.5", "train.epochs must be of type integer"),
        ("train.epochs=true", "train.epochs must be of type integer"),
        ("train.batch_size=[16, 0]", "train.batch_size must be greater than 0, got 0"),
        ("train.lr=nan", "train.lr must be a finite number"),
        ("train.lr=1e300", "train.lr must be less than or equal to 3.4e+38"),
        ("train.decay_at=[0.3]", 'add schedule = "step"'),
        (
            "arms.g={norm = 'group', sync_norm = true}",
            'sync_norm would be ignored by norm = "group"',
        ),
        ("arms.s={norm = 'scaled', target_std = 1e-300}", "greater than or equal to 1e-18"),
        ("train.lr=[]", "train.lr is an empty list"),
        ("train.lr=[1, 1.0]", "train.lr lists 1.0 twice"),
        ("seeds=[1, 1]", "seeds lists 1 twice"),
        ("seeds=3", "seeds must be of type list"),
        ("model.args.when=2024-01-01", "model.args.when"),
        ("format_version=2", "upgrade trimnorm"),
        ("train.epochs", "KEY=VALUE"),
        ("name.first=x", "name is not a table"),
    ],
)
def test_a_mistake_is_refused_with_its_key(tmp_path, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan(tmp_path, override)


@pytest.mark.parametrize("setting", ["threshold=1", "target_std=0", "variance_floor=-1"])
def test_a_setting_that_the_layer_would_refuse_is_refused_first(tmp_path, setting):
    with pytest.raises(UserError, match=f"arms.control.{setting.split('=')[0]} must be"):
        plan(tmp_path, "arms.control.norm=filtered", f"arms.control.{setting}")


def test_too_many_trials_are_refused_without_being_listed(tmp_path):
    values = list(range(1, 1001))
    keys = ("epochs", "batch_size", "lr", "warmup_steps")
    with pytest.raises(UserError, match="1,000,000,000,000 trials"):
        plan(tmp_path, *(f"train.{key}={values}" for key in keys))


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = write_study(tmp_path)
    clean = plan_study(read_source(str(path)))
    path.write_text(TINY, encoding="utf-8-sig", newline="\r\n")
    assert plan_study(read_source(str(path))) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TINY.encode("utf-16"), "not UTF-8"),
        (b"seeds = [0,\nname", "not valid TOML"),
        ("\nname =\xa0'x'".encode(), r"name =\\xa0"),
    ],
)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "s.toml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_source(str(tmp_path / "s.toml"))


def test_a_misspelt_preset_gets_the_nearest_name():
    with pytest.raises(UserError, match='did you mean "quickstart"'):
        read_source("quickstrat")


def test_a_data_path_on_the_command_line_is_relative_to_the_shell(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    trial = plan(tmp_path, "data.path=images").trials[0]
    assert trial.config.data.path == str(tmp_path / "elsewhere" / "images")
