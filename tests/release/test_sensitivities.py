from tests.release.stored import V1_EXTENDED, read_json, stored_part, unpack
from trimnorm.simulation import Sensitivity


def test_a_stored_sensitivity_opens_whole_prints_and_saves(tmp_path):
    folder = unpack("results", tmp_path, V1_EXTENDED)
    stored, found = (
        read_json(folder / "sensitivity.json"),
        Sensitivity.load(folder / "sensitivity.json"),
    )
    assert stored_part(found.to_dict(), stored) == stored | {"format_version": 2}
    assert found.skip == stored["skip"]
    printed = (folder / "sensitivity.txt").read_text(encoding="utf-8")
    assert str(found).splitlines()[-1] == printed.splitlines()[-1]

    found.save(folder / "again.json")
    assert Sensitivity.load(folder / "again.json").to_dict() == found.to_dict()
    found.save(folder / "page.html")
    assert "<svg" in (folder / "page.html").read_text(encoding="utf-8")
