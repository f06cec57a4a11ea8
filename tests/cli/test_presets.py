from typer.testing import CliRunner

from trimnorm.cli import app
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source


def test_a_printed_preset_is_the_same_study_as_the_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_bytes(CliRunner().invoke(app, ["presets", "sigma"]).stdout_bytes)
    assert plan_study(read_source("mine.toml")) == plan_study(read_source("sigma"))


def test_an_unknown_preset_is_answered_with_the_known_ones():
    result = CliRunner().invoke(app, ["presets", "../records"])
    assert "choose from quickstart" in str(result.exception)
