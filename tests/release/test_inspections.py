"""The JSON of an inspection and of a watcher, as each release wrote it."""

import csv
import html

import pytest

from tests.release.stored import V1, V1_EXTENDED, read_json, stored_part, unpack
from trimnorm.errors import UserError
from trimnorm.inspection import Inspection, result

NAMES = ["inspection.json", "watcher.json"]


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    return unpack("results", tmp_path_factory.mktemp("results"), V1_EXTENDED)


@pytest.fixture(params=[(release, name) for release in ("first", "extended") for name in NAMES])
def path(request, extended):
    release, name = request.param
    return (V1 if release == "first" else extended) / name


def test_every_figure_is_read_and_saved_again(path, tmp_path, monkeypatch):
    monkeypatch.setattr(result, "MOST_SAVED_NUMBERS", 0)  # as for a model of any size
    stored, found = read_json(path), Inspection.load(path)
    found.save(tmp_path / "again.json")
    for now in found.to_dict(), Inspection.load(tmp_path / "again.json").to_dict():
        assert stored_part(now, stored) == stored | {"format_version": now["format_version"]}


def test_the_page_gives_every_finding_and_the_summary_every_warning(path, tmp_path):
    stored, found = read_json(path), Inspection.load(path)
    found.save(tmp_path / "page.html")
    page = html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "<svg" in page
    assert all(finding["text"] in page for finding in stored["findings"])
    warnings = [each for each in stored["findings"] if each["level"] in ("warn", "bad")]
    assert warnings
    assert all(finding["title"] in str(found) for finding in warnings)


@pytest.mark.parametrize("name", NAMES)
def test_inputs_that_were_never_checked_do_not_pass_for_sound(tmp_path, name):
    found = Inspection.load(V1 / name)
    assert found.to_dict()["suspects"] is None
    with pytest.raises(UserError, match="inspect the model again"):
        found.save(tmp_path / "suspects.csv")


def test_the_suspects_are_those_that_the_release_listed(extended, tmp_path):
    Inspection.load(extended / "inspection.json").save(tmp_path / "suspects.csv")
    now, stored = (
        list(csv.DictReader((folder / "suspects.csv").read_text(encoding="utf-8").splitlines()))
        for folder in (tmp_path, extended)
    )
    assert stored
    assert now == [row | {"channel": "", "value": ""} for row in stored]
