import json
import os

import pytest
import torch
from torch import nn

from tests.inspection.helpers import planted_batches
from trimnorm.errors import UserError
from trimnorm.inspection import Inspection, inspect, result


@pytest.fixture(scope="module")
def found():
    return inspect(nn.BatchNorm2d(3), planted_batches())


def test_json_holds_every_figure_and_loads_again(found, tmp_path):
    path = tmp_path / "new" / "found.json"
    found.save(path)
    assert json.loads(path.read_text()) == found.to_dict() == Inspection.load(path).to_dict()


def test_a_large_models_json_is_small_and_gives_the_same_summary_and_page(monkeypatch, tmp_path):
    monkeypatch.setattr(result, "MOST_SAVED_NUMBERS", 9 * 20)
    model = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 6))
    found = inspect(model, [torch.randn(40, 4)])
    found.save(tmp_path / "a.json")
    assert (tmp_path / "a.json").stat().st_size < 30_000
    loaded = Inspection.load(tmp_path / "a.json")
    assert (str(loaded), loaded._repr_html_()) == (str(found), found._repr_html_())
    (narrow, wide), (whole, _) = loaded.to_dict()["layers"], found.to_dict()["layers"]
    assert narrow["kurtosis"] == pytest.approx(whole["kurtosis"], rel=1e-4)
    assert "kurtosis" not in wide
    assert "left out for 3 of 4 tensors" in loaded.to_dict()["omitted"]
    assert len(whole["tensors"]["output"]["kurtosis"]) == 5000
    loaded.save(tmp_path / "b.json")
    assert Inspection.load(tmp_path / "b.json").to_dict() == loaded.to_dict()


@pytest.mark.parametrize("name", ["a.json", "a.html", "a.csv"])
def test_a_full_disk_leaves_the_old_file(found, tmp_path, monkeypatch, name):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        found.save(tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_file_name_that_is_not_valid_unicode_is_saved_and_read_back(tmp_path):
    found = inspect(nn.BatchNorm2d(3), planted_batches(), ids=["caf\udce9.png"] * 24)
    found.save(tmp_path / "a.json")
    assert Inspection.load(tmp_path / "a.json").to_dict() == found.to_dict()


def test_to_dict_is_the_callers_own_copy(found):
    found.to_dict()["layers"][0]["kurtosis"].clear()
    assert len(found.to_dict()["layers"][0]["kurtosis"]) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 3}', "upgrade trimnorm"),
        ('{"format_version": 1, "trials": []}', "another kind of result"),
        ('{"format_version": 2, "trials": []}', "another kind of result"),
        ('{"format_version": 2, "threshold": NaN}', "holds NaN"),
        ("[]", "no format_version"),
        ("<html>", "cannot read"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "x.json").write_text(text)
    with pytest.raises(UserError, match=message):
        Inspection.load(tmp_path / "x.json")


def test_a_bad_destination_is_named(found, tmp_path):
    with pytest.raises(UserError, match=r"\.html or a \.json"):
        found.save(tmp_path / "found.pdf")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot write"):
        found.save(tmp_path / "file" / "found.json")


def test_a_notebook_gets_the_page_in_a_frame(found):
    shown = found._repr_html_()
    assert shown.startswith("<iframe")
    assert shown.count("<") == 2
    assert "Outliers dominate" in shown


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record.pop("mode"),
        lambda record: record.update(layers=None),
        lambda record: record["layers"][0].update(max_z="big"),
        lambda record: record.update(mode="training"),
        lambda record: record["layers"][0].pop("z_histogram"),
    ],
)
def test_a_damaged_file_is_named(found, tmp_path, damage):
    record = found.to_dict()
    damage(record)
    (tmp_path / "x.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"x\.json is damaged"):
        Inspection.load(tmp_path / "x.json").save(tmp_path / "x.html")
    assert not (tmp_path / "x.html").exists()
