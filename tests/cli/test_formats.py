import pytest
from typer.testing import CliRunner

from trimnorm.cli import app
from trimnorm.errors import UserError


def run(*arguments):
    return CliRunner().invoke(app, ["formats", *map(str, arguments)], catch_exceptions=False)


def test_it_prints_the_figures_and_plots_them(tmp_path):
    page = tmp_path / "new" / "f.html"
    printed = run("float4_e2m1fn", "--std", 0.25, "--std", 2, "--out", page).output
    rows = [line.split()[1:] for line in printed.splitlines() if line.startswith("float4")]
    assert [float(cell) for cell in rows[1]] == pytest.approx([4.8, 18.9], abs=0.1)
    assert rows[3] == ["3", "15"]
    assert page.read_text(encoding="utf-8").count("<svg") == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["fp8"], "unknown format"), (["--std", 0], "σ must be"), (["--out", "x.png"], r"\.html")],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        run(*arguments)
    assert not list(tmp_path.iterdir())
