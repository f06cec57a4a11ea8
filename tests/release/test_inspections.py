"""The JSON of an inspection and of a watcher, from the first release."""

import html

import pytest

from tests.release.stored import V1, read_json, stored_part
from trimnorm.errors import UserError
from trimnorm.inspection import Inspection

pytestmark = pytest.mark.parametrize("name", ["inspection.json", "watcher.json"])


def test_every_figure_is_read_and_saved_again(tmp_path, name):
    stored, found = read_json(V1 / name), Inspection.load(V1 / name)
    found.save(tmp_path / name)
    for now in found.to_dict(), Inspection.load(tmp_path / name).to_dict():
        assert stored_part(now, stored) == stored | {"format_version": now["format_version"]}


def test_no_empty_list_of_suspects_passes_for_a_clean_bill(tmp_path, name):
    with pytest.raises(UserError, match="inspect the model again"):
        Inspection.load(V1 / name).save(tmp_path / "suspects.csv")


def test_summary_and_page_give_every_finding(tmp_path, name):
    stored, found = read_json(V1 / name), Inspection.load(V1 / name)
    found.save(tmp_path / "page.html")
    page = html.unescape((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "<svg" in page
    assert stored["findings"]
    for finding in stored["findings"]:
        assert finding["text"] in page
        assert finding["text"] in " ".join(str(found).split())
