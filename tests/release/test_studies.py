"""A study file, its finished and its interrupted folder, and the presets of the first release."""

import csv
import json
import shutil

import pytest
import torch
from PIL import Image

from tests.release import command
from tests.release.stored import V1, read_json, stored_part, unpack

STUDY = V1 / "study.toml"
PRESETS = read_json(V1 / "presets.json")


@pytest.fixture
def finished(tmp_path):
    return unpack("finished", tmp_path / "finished")


def read_results(folder):
    with (folder / "summary.csv").open(encoding="utf-8", newline="") as file:
        return read_json(folder / "summary.json") | {"rows": list(csv.DictReader(file))}


def read_lines(trial):
    """Less the accuracies, which move by whole images."""
    lines = map(json.loads, (trial / "metrics.jsonl").read_text().splitlines())
    return [{key: line[key] for key in line.keys() - {"top1", "top5"}} for line in lines]


def assert_holds(now, stored, **tolerance):
    def roughly(value):
        if isinstance(value, dict):
            return {key: roughly(item) for key, item in value.items() if key != "format_version"}
        if isinstance(value, list):
            return list(map(roughly, value))
        return pytest.approx(value, **tolerance) if isinstance(value, float) else value

    expected = roughly(stored)
    assert stored_part(now, expected) == expected


def test_report_gives_the_stored_figures(finished):
    stored = read_results(finished)
    for name in "summary.json", "summary.csv", "report.html":
        (finished / name).unlink()
    outcome = command.run("report", finished)
    assert outcome.exit_code == 0
    assert_holds(read_results(finished), stored, rel=1e-9)
    page = (finished / "report.html").read_text(encoding="utf-8")
    for trial in stored["trials"]:
        assert trial["arm"] in page
        assert trial["arm"] in outcome.printed


def test_finished_study_is_not_trained_again(finished):
    def trial_files():
        return {
            path: (path.read_bytes(), path.stat().st_mtime) for path in finished.glob("*/[!.]*")
        }

    stored, before = read_results(finished), trial_files()
    outcome = command.sweep(STUDY, finished)
    assert (outcome.exit_code, outcome.steps) == (0, 0)
    assert trial_files() == before
    assert_holds(read_results(finished), stored, rel=1e-9)


def test_interrupted_study_goes_on_from_its_step_to_the_same_end(tmp_path, finished):
    resumed = unpack("interrupted", tmp_path / "interrupted")
    # One trial had ended, one had taken 3 of its 8 steps, and 14 had not begun.
    assert [read_lines(path.parent)[-1]["step"] for path in sorted(resumed.glob("*/*.pt"))] == [
        8,
        3,
    ]
    outcome = command.sweep(STUDY, resumed)
    assert (outcome.exit_code, outcome.steps) == (0, 5 + 14 * 8)
    for trial in read_json(finished / "summary.json")["trials"]:
        now, stored = resumed / trial["folder"], finished / trial["folder"]
        # CPUs differ in the order of their sums, and a last bit can tip a ReLU or a maximum.
        weights = [torch.load(folder / "checkpoint.pt")["model"] for folder in (now, stored)]
        torch.testing.assert_close(*weights, rtol=0, atol=4e-3)
        assert_holds(read_lines(now), read_lines(stored), rel=1e-2, abs=1e-3)


def test_trained_model_of_every_norm_opens(tmp_path, finished):
    (tmp_path / "images").mkdir()
    Image.linear_gradient("L").save(tmp_path / "images" / "ramp.png")
    options = "--data", tmp_path / "images", "--layers", "fc", "--device", "cpu"
    trials = list(finished.glob("*-seed0-*"))
    assert len(trials) == 8
    for trial in trials:
        assert command.run("inspect", trial, *options, "--out", trial / "found.json").exit_code == 0
        assert [layer["name"] for layer in read_json(trial / "found.json")["layers"]] == ["fc"]


def test_every_preset_is_still_there():
    listed = [line.split()[0] for line in command.run("presets").printed.splitlines() if line]
    assert set(PRESETS) <= set(listed)


@pytest.mark.parametrize("name", [name for name, folders in PRESETS.items() if folders])
def test_preset_finds_the_trials_that_it_ran(tmp_path, finished, name):
    record = next(finished.glob("*/trial.json"))
    for folder in set(PRESETS[name]):
        (tmp_path / name / folder).mkdir(parents=True)
        shutil.copy(record, tmp_path / name / folder)
    # The quickstart is the demo, and moves on; a copy of the release's text keeps its trials.
    study = V1 / "quickstart.toml" if name == "quickstart" else name
    outcome = command.run("sweep", study, "--out", tmp_path / name, "--dry-run", "--device", "cpu")
    assert outcome.printed.count("(done)") == len(PRESETS[name])
