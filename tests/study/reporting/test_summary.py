import csv
import io
import json

import pytest
from scipy import stats

from tests.study.reporting.samples import arm, detector, save, summary, trial
from trimnorm.cli.report import report
from trimnorm.errors import UserError
from trimnorm.study.reporting.summary import as_csv, as_json


def test_a_trial_has_the_documented_fields():
    finished = trial(
        "filtered",
        3,
        varied={"threshold": 2},
        condition={"batch_size": 16},
        folder="f",
        backend="numba",
        weights_sha256="ab12",
        peak_memory=2**20,
        metrics={"train_loss": 0.5, "val_loss": float("inf"), "top1": 84.0, "top5": 99.5},
    )
    stored = as_json(summary([finished]))
    assert stored["format_version"] == 1
    assert stored["trials"] == [
        {
            "arm": "filtered",
            "settings": {"norm": "filtered", "threshold": 2, "batch_size": 16},
            "seed": 3,
            "status": "finished",
            "backend": "numba",
            "weights_sha256": "ab12",
            "metrics": {"train_loss": 0.5, "val_loss": None, "top1": 84.0, "top5": 99.5},
            "peak_memory": 2**20,
            "folder": "f",
            "error": None,
        }
    ]


def test_only_trials_that_have_ended_are_listed():
    stored = as_json(summary(arm("control", [80.0, "diverged", "failed", "running", "pending"])))
    assert [one["status"] for one in stored["trials"]] == ["finished", "diverged", "failed"]
    assert stored["unfinished"] == 2
    assert stored["trials"][2]["metrics"] == dict.fromkeys(
        ["train_loss", "val_loss", "top1", "top5"]
    )


def test_detection_has_its_own_metrics():
    (stored,) = as_json(summary([detector("control", 0, 30)]))["trials"]
    scores = {"box_ap": 33, "box_ap50": 53, "seg_ap": 30, "seg_ap50": 50}
    assert stored["metrics"] == {"train_loss": 1.0, "val_loss": None, **scores}


def test_stored_intervals_are_scipys_corrected_for_the_number_of_arms():
    control, first, second = [80.0, 70.0, 60.0], [82.0, 72.1, 61.9], [81.0, 69.0, 60.5]
    study = summary(arm("control", control), arm("a", first), arm("b", second))
    comparisons = as_json(study)["comparisons"]
    assert [one["verdict"] for one in comparisons] == ["better", "undecided"]
    for stored, values in zip(comparisons, (first, second), strict=True):
        expected = stats.ttest_rel(values, control).confidence_interval(1 - 0.05 / 2)
        assert stored["differences"]["top1"]["interval"] == pytest.approx(expected)


def test_csv_has_a_row_for_each_trial_and_runs_no_formula():
    odd = trial('=HYPERLINK("x"),\nnext', 0, varied={"target_mean": -0.5}, error="@SUM(1)")
    control, row = csv.DictReader(io.StringIO(as_csv(summary(arm("control", [80.0]), [odd]))))
    assert (control["top1"], control["target_mean"], control["backend"]) == ("80.0", "", "")
    assert (row["arm"], row["error"]) == ('\'=HYPERLINK("x"),\nnext', "'@SUM(1)")
    assert row["target_mean"] == "-0.5"


def test_report_command_rebuilds_the_files_of_an_unfinished_study(tmp_path, capsys):
    save(summary(arm("control", [80.0, "running"]), arm("σ", [81.0, "pending"])), tmp_path)
    report(tmp_path)
    assert len(json.loads((tmp_path / "summary.json").read_bytes())["trials"]) == 2
    assert len((tmp_path / "summary.csv").read_bytes().splitlines()) == 3
    assert "This study is unfinished" in (tmp_path / "report.html").read_text("utf-8")
    assert str(tmp_path / "report.html") in capsys.readouterr().out


def test_report_command_leaves_a_wrong_folder_untouched(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UserError, match=r"study\.json"):
            report(folder)
    assert not list(tmp_path.iterdir())


def test_an_error_that_quotes_an_undecodable_file_name_is_stored(tmp_path):
    error = "no such file: caf\udce9.jpg"
    report(save(summary([trial("control", 0, status="failed", error=error)]), tmp_path))
    assert json.loads((tmp_path / "summary.json").read_bytes())["trials"][0]["error"] == error
