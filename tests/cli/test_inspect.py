import csv
import json
import sys

import numpy as np
import pytest
from PIL import Image

from trimnorm.cli import main

STUDY = """
name = "tiny"
seeds = [0]
[data]
name = "fashion-mnist-small"
train_limit = 20
val_limit = 10
[model]
name = "small-cnn"
width = 0.25
[train]
epochs = 1
batch_size = 10
[arms.control]
norm = "stock"
"""
OWN_MODEL = """
from torch import nn
from torchvision.transforms.functional import to_tensor

def build():
    return nn.Sequential(nn.BatchNorm2d(3)), to_tensor

def normalised():
    return nn.BatchNorm2d(3)

def half():
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)).half(), to_tensor

def grey():
    return nn.BatchNorm2d(1), to_tensor

def untransformed():
    return nn.BatchNorm2d(3), lambda image: image
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command beside `images`, of which `dogs/odd one.png` has a bright pixel."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inspected_model.py").write_text(OWN_MODEL)
    random = np.random.default_rng(0)
    for name in ("cats/a.png", "cats/b.png", "dogs/c.png", "dogs/odd one.png"):
        pixels = random.integers(20, size=(16, 16), dtype=np.uint8)
        pixels[3, 4] += 200 * ("odd" in name)
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "images" / name)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trimnorm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_a_users_model_is_inspected_and_inputs_are_named_by_file(run, tmp_path):
    outs = "--out", "a.html", "--out", "a.json"
    code, said = run("inspect", "inspected_model:build", "--data", "images", *outs)
    assert code == 0
    assert "Outliers sway" in said
    assert "dogs/odd one.png" in (tmp_path / "a.html").read_text()
    hit = json.loads((tmp_path / "a.json").read_text())["layers"][0]["top_inputs"][0]
    assert (hit["id"], hit["label"], hit["position"]) == ("dogs/odd one.png", "dogs", [3, 4])


@pytest.mark.parametrize("function", ["build", "normalised"])
def test_an_image_that_was_divided_by_255_is_named_in_a_csv(run, tmp_path, function):
    photos = np.random.default_rng(0).integers(256, size=(6, 224, 224), dtype=np.uint8)
    photos[4] //= 200
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(photos):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{index}.png")
    code, said = run("inspect", f"inspected_model:{function}", "--data", "photos", "--out", "a.csv")
    assert (code, "1 is too small" in said) == (0, True)
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [(row["id"], row["reason"]) for row in rows] == [("4.png", "too small")]


def test_a_torchvision_name_brings_its_preprocessing(run, tmp_path):
    options = "--weights", "none", "--limit", 1, "--layers", "conv1.1", "--out", "a.json"
    assert run("inspect", "shufflenet_v2_x0_5", "--data", "images", *options)[0] == 0
    (layer,) = json.loads((tmp_path / "a.json").read_text())["layers"]
    assert layer["top_inputs"][0]["grid"] == [112, 112]


def test_a_trial_is_inspected_and_a_whole_study_points_to_one(run, tmp_path):
    (tmp_path / "tiny.toml").write_text(STUDY)
    assert run("sweep", "tiny.toml", "--out", "study")[0] == 0
    (trial,) = (path.parent for path in tmp_path.glob("study/*/trial.json"))
    code, said = run("inspect", trial, "--data", "images", "--out", "a.json")
    assert (code, "3 layers in eval mode, 4 inputs" in " ".join(said.split())) == (0, True)
    code, said = run("inspect", "study", "--data", "images")
    assert (code, trial.name in said) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "nowhere"], "nowhere"),
        (["--data", "images", "--out", "a.txt"], ".html or a .json"),
        (["--data", "images", "--threshold", "0.5"], "greater than 1"),
        (["--data", "images", "--device", "tpu"], "not available"),
    ],
)
def test_a_mistake_exits_with_2(run, options, message):
    code, said = run("inspect", "inspected_model:build", *options)
    assert code == 2
    assert message in said


def test_a_half_precision_model_gets_images_of_its_own_type(run):
    assert run("inspect", "inspected_model:half", "--data", "images", "--out", "a.json")[0] == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [("grey", "fails on a batch of shape (4, 3, 16, 16)"), ("untransformed", "return a tensor")],
)
def test_preprocessing_that_does_not_suit_the_model_exits_with_2(run, function, message):
    code, said = run("inspect", f"inspected_model:{function}", "--data", "images")
    assert (code, message in said) == (2, True)
