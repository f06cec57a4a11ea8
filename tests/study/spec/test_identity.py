import json
import shutil
from dataclasses import make_dataclass, replace

import pytest

from tests.study.studies import FAULTY, plan, trials
from trimnorm.datasets.loading import EMBEDDED_FOLDER
from trimnorm.study.schema import NormConfig
from trimnorm.study.spec import identity
from trimnorm.study.store.records import Trial

FIRST_DEFAULTS = {
    "data": {
        "name": None,
        "path": None,
        "download": False,
        "image_size": None,
        "train_limit": None,
        "val_limit": None,
        "augment": True,
        "validate_on_train": False,
        "corrupt_fraction": 0.0,
        "corrupt_kind": "scaled",
        "corrupt_scale": 100.0,
        "workers": None,
        "args": {},
    },
    "model": {
        "name": "small-cnn",
        "width": 1.0,
        "head": None,
        "weights": None,
        "backbone_weights": None,
        "loss": None,
        "args": {},
    },
    "train": {
        "epochs": None,
        "steps": None,
        "batch_size": 64,
        "optimizer": "sgd",
        "lr": 0.05,
        "momentum": 0.9,
        "weight_decay": 0.0,
        "schedule": "cosine",
        "warmup_steps": 0,
        "decay_at": [0.5, 0.75],
        "clip_norm": 0.0,
        "guard": False,
        "drop_corrupted": False,
        "clip_inputs": False,
        "update_bn": False,
        "precision": "float32",
        "activation_format": "none",
        "round_before_affine": False,
        "round_gradients": False,
        "tf32": False,
        "channels_last": False,
        "compile": False,
        "sync_norm": False,
        "eval_every": 1,
        "eval_at": [],
        "calibration_batches": 16,
        "diagnostics": [],
    },
    "norm": {
        "norm": "",
        "threshold": 4.0,
        "target_mean": 0.0,
        "target_std": 1.0,
        "variance_floor": 0.0,
        "groups": 32,
        "compensate": False,
        "args": {},
    },
}


def folder_of(tmp_path, *overrides):
    return trials(tmp_path, *overrides)[0].folder


@pytest.mark.parametrize(
    "change",
    [
        "seeds=[1]",
        "train.lr=0.06",
        "train.eval_at=[3]",
        "data.corrupt_fraction=0.1",
        "model.width=0.5",
        "arms.control.norm=noisy",
        "arms.control.clip_norm=1",
    ],
)
def test_a_changed_setting_is_another_trial(tmp_path, change):
    assert folder_of(tmp_path, change) != folder_of(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        "name=renamed",
        "seeds=[0, 1]",
        "train.lr=0.05",
        "train.weight_decay=0",
        "train.batch_size=[16, 32]",
        "data.workers=3",
        "arms.later.norm=group",
    ],
)
def test_what_cannot_change_a_result_keeps_the_trial(tmp_path, change):
    assert folder_of(tmp_path, change) == folder_of(tmp_path)


def test_folder_names_stay_those_of_the_first_release(tmp_path):
    """If this fails, every user's finished trials would run again. Do not update the name."""
    trial = plan(tmp_path, "arms.control.norm=filtered", "arms.control.threshold=2").trials[0]
    assert identity.folder_name(trial, ["data", ""], 1) == "control-threshold2-seed0-da288c517d94"


def test_the_embedded_data_keeps_the_fingerprint_of_the_first_release(tmp_path):
    assert folder_of(tmp_path) == "control-seed0-b01cfe8f70b4"


def test_defaults_stay_those_of_the_first_release():
    """An identity leaves defaults out, so a changed one would pass old results off as new."""
    assert identity._DEFAULTS == FIRST_DEFAULTS  # a new key goes in there too


def test_a_key_added_by_a_later_release_keeps_the_trial(tmp_path, monkeypatch):
    trial = plan(tmp_path).trials[0]
    before = identity.folder_name(trial, [], 1)
    monkeypatch.setitem(identity._DEFAULTS["norm"], "later", False)
    later = make_dataclass("Later", [("later", bool, False)], bases=(NormConfig,), frozen=True)
    config = replace(trial.config, norm=later(**vars(trial.config.norm)))
    assert identity.folder_name(replace(trial, config=config), [], 1) == before


def test_a_stored_trial_that_lacks_a_later_key_opens_with_its_default(tmp_path):
    trial = plan(tmp_path, "arms.control.lr=[0.1]").trials[0]
    stored = json.loads(json.dumps(trial.to_json()))
    assert stored["swept"] == {"lr": 0.1}
    del stored["config"]["train"]["round_gradients"]
    assert Trial.from_json(stored) == trial


def test_moved_data_keeps_the_trial(tmp_path):
    names = []
    for place in ("here", "there"):
        shutil.copytree(EMBEDDED_FOLDER, tmp_path / place)
        names.append(folder_of(tmp_path, "data.name=", f"data.path={tmp_path / place}"))
    assert names[0] == names[1]


def test_edited_model_code_is_another_trial(tmp_path):
    study = plan(tmp_path, *FAULTY)
    before = identity.assign_folders(study).trials[0].folder
    source = tmp_path / "faulty.py"
    source.write_text(source.read_text().replace("Dropout(0.2)", "Dropout(0.3)"))
    assert identity.assign_folders(study).trials[0].folder != before


def test_an_arm_s_name_cannot_lead_out_of_the_folder(tmp_path):
    trial = replace(plan(tmp_path).trials[0], arm="../../<b>é/" + "x" * 300)
    name = identity.folder_name(trial, [], 1)
    assert name.startswith("b_é_xxx")
    assert len(name) < 80
