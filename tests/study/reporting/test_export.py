import pytest

from tests.report.texts import AWKWARD
from tests.study.reporting.samples import brief, save, summary
from trimnorm.cli.report import report
from trimnorm.errors import UserError
from trimnorm.study.reporting import export


def write_export(results, folder):
    return export.write_export(results, folder.parent / "study", folder)


def study(name="sample"):
    return summary(
        brief("control", [80.0, 70.0, 60.0]), brief("new", [82.0, 72.1, 61.9]), name=name
    )


def read(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_each_figure_and_table_is_written_in_two_forms_and_named(tmp_path, capsys):
    out = tmp_path / "paper" / "results"
    report(save(study(), tmp_path / "study"), export=out)
    tables = "differences", "rankings", "final", "settings", "trials"
    expected = {f"{stem}.{form}" for stem in tables for form in ("tex", "md")}
    assert read(out).keys() == expected | {"differences.pdf", "differences.svg"}
    printed = capsys.readouterr().out
    assert f"Wrote 1 figure to {out}\n  differences.pdf, .svg\nWrote 5 tables" in printed
    assert all(f"  {stem}.tex, .md\n" in printed for stem in tables)
    assert r"new & 3 & 72.00 $\pm$ 10.05 \\" in (out / "final.tex").read_text()
    assert "| new | better | **+2.00** (+1.75 to +2.25) |" in (out / "differences.md").read_text()


def test_an_export_again_gives_the_same_bytes_and_another_baseline_other_files(tmp_path):
    (tmp_path / "main.tex").write_text("mine")
    write_export(study("図 (1)"), tmp_path)
    first = read(tmp_path)
    write_export(study("図 (1)"), tmp_path)
    write_export(study("図 (1)").compared_with("new"), tmp_path)
    assert first.items() < read(tmp_path).items()
    assert first["main.tex"] == b"mine"
    assert "Each arm minus “new”" in (tmp_path / "differences-against-new.md").read_text("utf-8")


def test_nothing_is_written_if_a_users_file_is_in_the_way(tmp_path):
    (tmp_path / "final.tex").write_text("my paper")
    with pytest.raises(UserError, match=r"would replace final\.tex"):
        write_export(study(), tmp_path)
    assert read(tmp_path) == {"final.tex": b"my paper"}


def test_another_run_of_the_same_study_replaces_nothing(tmp_path):
    out, first, second = tmp_path / "paper", *(save(study(), tmp_path / name) for name in "ab")
    report(first, export=out)
    before = read(out)
    with pytest.raises(UserError, match=f"did not come from {second}"):
        report(second, export=out)
    assert read(out) == before


def test_a_project_may_move_and_git_change_its_line_endings_but_an_edit_is_kept(tmp_path):
    (tmp_path / "old").mkdir()
    report(save(study(), tmp_path / "old/run"), export=tmp_path / "old/paper")
    home = (tmp_path / "old").rename(tmp_path / "new")
    table = home / "paper/final.tex"
    table.write_bytes(table.read_bytes().replace(b"\n", b"\r\n"))
    report(home / "run", export=home / "paper")
    table.write_text(edited := table.read_text().replace("control", "Baseline"))
    with pytest.raises(UserError, match=r"would replace final\.tex in"):
        report(home / "run", export=home / "paper")
    assert table.read_text() == edited


@pytest.mark.parametrize(("path", "cause"), [("file", "it is a file"), ("file/below", "Not a dir")])
def test_a_bad_folder_is_refused(tmp_path, path, cause):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"cannot export to .*: {cause}"):
        write_export(study(), tmp_path / path)


def test_users_text_cannot_steer_a_name_or_make_two_files_share_one(tmp_path):
    values = [*AWKWARD, "/", "a", "A", "a-2", "図" * 200, "図" * 201]
    arms = (brief(AWKWARD[4], ["pending"], condition={"path": value}) for value in values)
    done = write_export(summary(*arms, name=AWKWARD[4]), tmp_path / "out")
    names = [name for table in done.tables for name in table]
    assert sorted(path.name for path in tmp_path.rglob("*")) == sorted([*names, "out"])
    assert len({name.casefold() for name in names}) == len(names)
    assert len([name for name in names if name.startswith("final-path-")]) == 2 * len(values)


def test_files_that_an_export_leaves_out_of_date_are_named_and_kept(tmp_path, capsys):
    out = tmp_path / "paper"
    unsettled = summary(brief("control", [80.0, 70.0]), brief("new", [82.0, 69.0]), name="sample")
    assert write_export(unsettled, out).outdated == []
    assert write_export(unsettled.compared_with("new"), out).outdated == []
    (out / "main.tex").write_text("mine")
    report(save(study(), tmp_path / "study"), export=out)
    assert "not brought up to date: seeds.md and seeds.tex\n" in capsys.readouterr().out
    assert (out / "seeds.tex").exists()
