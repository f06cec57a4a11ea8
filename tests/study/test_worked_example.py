"""The metric of the guide to one's own comparison, against an independent count."""

import re
import statistics
from pathlib import Path

import pytest

import trimnorm
from tests.study.own import without_report
from trimnorm.datasets import load_data
from trimnorm.study.store.records import load_study
from trimnorm.study.training.trained import load_trained

PAGE = (Path(__file__).parents[2] / "docs/guides/own-comparison.md").read_text(encoding="utf-8")


def macro_f1(guesses, labels):
    def f1(label):
        hits = sum(guess == true == label for guess, true in zip(guesses, labels, strict=True))
        return hits and statistics.harmonic_mean(
            [hits / guesses.count(label), hits / labels.count(label)]
        )

    return 100 * statistics.fmean(map(f1, set(labels)))


def test_the_recorded_metric_is_that_of_the_trained_model_with_its_own_norm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in re.findall(r"```\w+\n(# .*?)```", PAGE, re.DOTALL):
        Path(text.splitlines()[0].removeprefix("# ")).write_text(text)
    with without_report():
        folder = trimnorm.sweep("rms.toml", overrides=["seeds=[0]", "train.steps=4"]).folder
    trial = load_study(folder).trials[-1]
    images, labels, _ = next(load_data(trial.config.data, Path()).val_batches(200))
    model, _ = load_trained(folder / trial.folder)
    assert "BatchRMS" in repr(model)
    expected = macro_f1(model(images).argmax(1).tolist(), labels.tolist())
    assert trial.metrics["F1"] == pytest.approx(expected, abs=1e-3)
