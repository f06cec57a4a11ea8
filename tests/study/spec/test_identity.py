import json
import shutil
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from tests.study.studies import plan, sweep, trials
from trimnorm.datasets.loading import EMBEDDED_FOLDER
from trimnorm.study import schema
from trimnorm.study.spec.identity import assign_folders, folder_name
from trimnorm.study.store.records import Trial

FILTERED = "arms.control.norm=filtered"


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
        "arms.control.compress=8",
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


def test_a_trial_is_matched_by_its_record_even_if_that_lacks_a_later_key(tmp_path):
    _, _, (before,) = sweep(tmp_path)
    # As if the release before `compress` had written it, under another hash.
    older = (tmp_path / "out" / before["folder"]).rename(tmp_path / "out" / "control-seed0-older")
    assert assign_folders(plan(tmp_path), older.parent).trials[0].folder == before["folder"]
    record = json.loads((older / "trial.json").read_text()) | {"folder": older.name}
    del record["config"]["train"]["compress"]
    (older / "trial.json").write_text(json.dumps(record))
    _, printed, (after,) = sweep(tmp_path)
    assert "0 of 1 trials to run" in printed
    assert after == before | {"folder": older.name}


def test_a_study_keeps_the_defaults_that_it_began_with(tmp_path, monkeypatch):
    _, _, (before,) = sweep(tmp_path, FILTERED)
    monkeypatch.setitem(schema.DEFAULTS, "variance_floor", 0.5)
    _, printed, (after,) = sweep(tmp_path, FILTERED)
    assert after == before
    assert "keeps the default that it began with" in printed
    (fresh,) = assign_folders(plan(tmp_path, FILTERED), tmp_path / "other").trials
    assert fresh.config.norm.variance_floor == 0.5
    assert fresh.folder != before["folder"]


def test_a_trial_reads_back_as_it_was_stored(tmp_path):
    (trial,) = trials(tmp_path, "arms.control.lr=[0.1]")
    assert TypeAdapter(Trial).validate_json(json.dumps(trial.to_json())) == trial


def test_moved_data_keeps_the_trial(tmp_path):
    names = []
    for place in ("here", "there"):
        shutil.copytree(EMBEDDED_FOLDER, tmp_path / place)
        names.append(folder_of(tmp_path, "data.name=", f"data.path={tmp_path / place}"))
    assert names[0] == names[1]


def test_an_arm_s_name_cannot_lead_out_of_the_folder(tmp_path):
    name = folder_name(replace(plan(tmp_path).trials[0], arm="../../<b>é/" + "x" * 300))
    assert name.startswith("b_é_xxx")
    assert len(name) < 80
