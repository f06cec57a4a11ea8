import json

import pytest
from torch import nn

from tests.inspection.helpers import planted_batches
from trimnorm.errors import UserError
from trimnorm.inspection import Inspection, inspect


@pytest.fixture(scope="module")
def found():
    return inspect(nn.BatchNorm2d(3), planted_batches())


def test_json_holds_every_figure_and_loads_again(found, tmp_path):
    path = tmp_path / "new" / "found.json"
    found.save(path)
    assert json.loads(path.read_text()) == found.to_dict() == Inspection.load(path).to_dict()


def test_to_dict_is_the_callers_own_copy(found):
    found.to_dict()["layers"][0]["kurtosis"].clear()
    assert len(found.to_dict()["layers"][0]["kurtosis"]) == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 2}', "upgrade trimnorm"),
        ('{"format_version": 1, "trials": []}', "not an inspection"),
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
    assert "Outliers sway" in shown


@pytest.mark.parametrize(
    "damage",
    [
        lambda record: record.pop("mode"),
        lambda record: record.update(layers=None),
        lambda record: record["layers"][0].update(max_z="big"),
        lambda record: record["layers"][0].update(mean=[float("nan")]),
        lambda record: record["layers"][0].pop("z_histogram"),  # only the page reads it
    ],
)
def test_a_damaged_file_is_named(found, tmp_path, damage):
    record = found.to_dict()
    damage(record)
    (tmp_path / "x.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=r"x\.json is damaged"):
        Inspection.load(tmp_path / "x.json").save(tmp_path / "x.html")
    assert not (tmp_path / "x.html").exists()
