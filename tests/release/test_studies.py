"""Each release's study file, with its finished and its interrupted folders."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from tests.release import command
from tests.release.stored import V1, V1_EXTENDED, read_json, stored_part, unpack
from tests.study.own import without_report
from trimnorm.study.training.trained import load_trained

STUDY = V1 / "study.toml"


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


def trial_files(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime) for path in folder.glob("*/[!.]*")}


def assert_same_training(now, stored):
    # CPUs differ in the order of their sums, and a last bit can tip a ReLU or a maximum.
    weights = [torch.load(folder / "checkpoint.pt")["model"] for folder in (now, stored)]
    torch.testing.assert_close(*weights, rtol=0, atol=4e-3)
    assert_holds(read_lines(now), read_lines(stored), rel=1e-2, abs=1e-3)


@pytest.mark.parametrize("release", [V1, V1_EXTENDED], ids=lambda path: path.name)
def test_report_gives_the_stored_figures(tmp_path, release):
    finished = unpack("finished", tmp_path, release)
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
    stored, before = read_results(finished), trial_files(finished)
    outcome = command.sweep(STUDY, finished)
    assert (outcome.exit_code, outcome.steps) == (0, 0)
    assert trial_files(finished) == before
    assert_holds(read_results(finished), stored, rel=1e-9)


def test_interrupted_study_goes_on_from_its_step_to_the_same_end(tmp_path, finished):
    resumed = unpack("interrupted", tmp_path / "interrupted")
    # One trial had ended, one had taken 3 of its 8 steps, and 14 had not begun.
    steps = [read_lines(path.parent)[-1]["step"] for path in sorted(resumed.glob("*/*.pt"))]
    assert steps == [8, 3]
    outcome = command.sweep(STUDY, resumed)
    assert (outcome.exit_code, outcome.steps) == (0, 5 + 14 * 8)
    trials = (read_json(folder / "summary.json")["trials"] for folder in (resumed, finished))
    for now, stored in zip(*trials, strict=True):
        assert_same_training(resumed / now["folder"], finished / stored["folder"])


def test_trained_model_of_every_norm_opens(tmp_path, finished):
    (tmp_path / "images").mkdir()
    Image.linear_gradient("L").save(tmp_path / "images" / "ramp.png")
    options = "--data", tmp_path / "images", "--layers", "fc", "--device", "cpu"
    trials = list(finished.glob("*-seed0-*"))
    assert len(trials) == 8
    for trial in trials:
        assert command.run("inspect", trial, *options, "--out", trial / "found.json").exit_code == 0
        assert [layer["name"] for layer in read_json(trial / "found.json")["layers"]] == ["fc"]


@pytest.fixture
def extended(tmp_path):
    """A study file with a guard, an own norm and an own metric, beside a copy of its code."""
    shutil.copy(V1_EXTENDED / "own.py", tmp_path)
    yield Path(shutil.copy(V1_EXTENDED / "study.toml", tmp_path))
    sys.modules.pop("own", None)


def by_arm(folder, *arms):
    return [trial for trial in read_json(folder / "summary.json")["trials"] if trial["arm"] in arms]


def test_only_guarded_arms_start_afresh_beside_their_old_folders(tmp_path, extended):
    folder = unpack("finished", tmp_path / "out", V1_EXTENDED)
    before, kept = trial_files(folder), by_arm(folder, "stock", "filtered", "rms")
    old = {trial["folder"] for trial in by_arm(folder, "guard")}
    outcome = command.sweep(extended, folder)
    assert (outcome.exit_code, outcome.steps) == (0, 2 * 8)
    assert "variance_floor=0." in outcome.printed
    assert before.items() <= trial_files(folder).items()
    assert_holds(by_arm(folder, "stock", "filtered", "rms"), kept, rel=1e-9)
    new = {trial["folder"] for trial in by_arm(folder, "guard")}
    assert (len(new), new & old) == (2, set())
    assert command.sweep(extended, folder).steps == 0


@pytest.mark.parametrize(
    ("name", "arm", "steps"),
    [
        ("interrupted", "filtered", 5 + 8 + 8),
        ("interrupted-guard", "filtered", 8 + 8),
        ("interrupted-own", "rms", 8 + 5),
    ],
)
def test_extended_study_goes_on_under_its_old_defaults(tmp_path, extended, name, arm, steps):
    resumed = unpack(name, tmp_path / "resumed", V1_EXTENDED)
    finished = unpack("finished", tmp_path / "finished", V1_EXTENDED)
    outcome = command.sweep(extended, resumed)
    assert (outcome.exit_code, outcome.steps) == (0, steps + 4 * 8)
    for now, stored in zip(by_arm(resumed, arm), by_arm(finished, arm), strict=True):
        assert_same_training(resumed / now["folder"], finished / stored["folder"])
    trials = read_json(resumed / "study.json")["trials"]
    assert {trial["config"]["norm"]["variance_floor"] for trial in trials} == {0}


def done(study, folder):
    outcome = command.run("sweep", study, "--out", folder, "--dry-run", "--device", "cpu")
    return outcome.printed.count("(done)")


def test_a_stored_study_that_lost_its_plan_keeps_its_defaults(tmp_path, extended):
    folder = unpack("finished", tmp_path / "out", V1_EXTENDED)
    (folder / "study.json").unlink()
    assert done(extended, folder) == 6
    assert not list(folder.glob("*/.sources.json"))  # a dry run writes nothing


def test_edited_code_shares_no_stored_trial(tmp_path, extended):
    folder = unpack("finished", tmp_path / "out", V1_EXTENDED)
    code = extended.with_name("own.py")
    code.write_text(code.read_text().replace("1e-5", "1e-3"))
    assert done(extended, folder) == 0


@pytest.fixture
def table(tmp_path):
    """Sweeps the stored study of a data function, with these labels in the file that it reads."""
    shutil.copy(V1_EXTENDED / "table.py", tmp_path)
    study = shutil.copy(V1_EXTENDED / "table.toml", tmp_path)
    folder = unpack("table", tmp_path / "out", V1_EXTENDED)

    def sweep(labels):
        (tmp_path / "labels.txt").write_text(labels)
        with without_report():
            return " ".join(command.sweep(study, folder).printed.split())

    return sweep


def test_a_data_function_s_stored_trial_is_reused_and_from_then_on_watched(table):
    assert "0 of 1 trials to run" in (printed := table("01" * 40))
    assert "version 0.1 did not record what a data function yields" in printed
    assert "version 0.1" not in table("01" * 40)
    assert "1 of 1 trials to run" in table("11" + "01" * 39)


@pytest.mark.parametrize("labels", ["0011" * 16 + "01" * 8, "01" * 39 + "11"], ids=["train", "val"])
def test_labels_that_were_mended_since_the_release_share_no_stored_trial(table, labels):
    assert "1 of 1 trials to run" in table(labels)


def test_a_stored_guard_is_loaded_with_what_it_had_learnt(tmp_path):
    (trial,) = unpack("finished", tmp_path, V1_EXTENDED).glob("guard-seed0-*")
    model, _ = load_trained(trial)
    seen = []
    model.conv1.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    x = torch.randn(2, 1, 28, 28)
    model(x * torch.tensor([1, 1000]).view(2, 1, 1, 1))
    assert torch.equal(seen[0][0], x[0])
    assert seen[0][1].abs().max() < 50
