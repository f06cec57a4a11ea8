"""Runs the code blocks of docs/own-comparison.md as they stand, with each trial cut short."""

import re
import shlex
import statistics
from pathlib import Path

import pytest

from tests.release import command
from tests.study.own import without_report
from trimnorm.datasets import load_data
from trimnorm.study.store.records import load_study
from trimnorm.study.training.trained import load_trained

PAGE = (Path(__file__).parents[2] / "docs" / "own-comparison.md").read_text(encoding="utf-8")


def macro_f1(guesses, labels):
    def f1(label):
        hits = sum(guess == true == label for guess, true in zip(guesses, labels, strict=True))
        return hits and statistics.harmonic_mean(
            [hits / guesses.count(label), hits / labels.count(label)]
        )

    return 100 * statistics.fmean(map(f1, set(labels)))


def cells(markdown):
    rows = (line for line in markdown.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def test_the_page_leads_from_a_norm_and_a_metric_to_its_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module, study, commands, notebook = re.findall(r"```\w+\n(.*?)```", PAGE, re.DOTALL)
    study = study.replace("[data]\n", "[data]\ntrain_limit = 128\nval_limit = 50\n")
    for text in module, study:
        Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
    sweep, export = (shlex.split(line)[1:] for line in commands.splitlines())
    with without_report():
        assert command.run(*sweep, "--workers", 0).exit_code == 0
        exec(notebook, cell := {})
    assert "0 of 9 trials to run" in capsys.readouterr().out
    assert command.run(*export).exit_code == 0

    table, shown = cells(Path("paper/final.md").read_text(encoding="utf-8")), cells(PAGE)
    assert table[0] == shown[0]
    assert [row[:2] for row in table] == [row[:2] for row in shown]
    assert r"\toprule" in Path("paper/final.tex").read_text(encoding="utf-8")
    assert {entry["metric"] for entry in cell["summary"].to_dict()["comparisons"]} == {"F1"}

    last_arm = load_study(Path("runs/rms")).trials[-3:]
    images, labels, _ = next(load_data(last_arm[0].config.data, Path()).val_batches(50))
    models = [load_trained(Path("runs/rms", trial.folder))[0] for trial in last_arm]
    assert "BatchRMS" in repr(models[0])
    scores = [macro_f1(model(images).argmax(1).tolist(), labels.tolist()) for model in models]
    assert float(table[-1][2].split()[0]) == pytest.approx(statistics.fmean(scores), abs=1e-3)
