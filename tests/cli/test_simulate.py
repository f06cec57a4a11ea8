import json

import numpy as np
import pytest

from trimnorm.cli import main

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "simulated_model.py").write_text(MODEL)

    def run(rows, *options):
        np.save("rows.npy", rows.astype("float32"))
        arguments = "inspect", "simulated_model:build", "--data", "rows.npy", "--out", "a.json"
        monkeypatch.setattr("sys.argv", ["trimnorm", *arguments, *options])
        with pytest.raises(SystemExit):
            main()
        return " ".join("".join(capsys.readouterr()).split())

    return run


@pytest.mark.parametrize("option", ["--simulate", "--like"])
def test_the_command_takes_a_recipe(run, tmp_path, option):
    rows = np.random.default_rng(0).normal(size=(64, 32))
    assert "torchao-int4, 2 layers" in run(rows, option, "torchao-int4")
    record = json.loads((tmp_path / "a-torchao-int4.json").read_text())
    assert (record["like"], record["activations"]) == ("torchao-int4", None)
    assert "or name a recipe: torchao-int8" in run(rows, option, "torchao")


def test_an_input_that_is_far_too_large_sets_no_scale(run, tmp_path):
    rows = np.random.default_rng(0).normal(size=(128, 32))
    rows[41] *= 1e4
    assert "as too large: row 41." in run(rows, "--simulate", "int8")
    record = json.loads((tmp_path / "a-int8.json").read_text())
    assert record["products"][0]["peak"] < 5
