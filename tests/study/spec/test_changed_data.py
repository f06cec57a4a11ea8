"""The ordinary step after `inspect`: mend the data, and sweep again."""

import pytest

from tests.study import own
from trimnorm.datasets import fingerprint_data

PARTS = """
from pathlib import Path
import torch
from torch import nn
from torch.utils.data import TensorDataset

def data(path=None):
    x = torch.randn(320, 4, generator=torch.Generator().manual_seed(0))
    file = (path or Path(__file__).parent) / "labels.csv"
    y = torch.tensor([int(line) for line in file.read_text().split()])
    x[:, 0] = torch.arange(320) % 2 * 4 - 2
    return TensorDataset(x[:256], y[:256]), TensorDataset(x[256:], y[256:])

def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
"""
SPOILED = "\n".join(str(row // 2 % 2) for row in range(320))
MENDED = "\n".join(str(row % 2) for row in range(320))


@pytest.mark.parametrize("others", [0, 1001])
def test_mended_labels_give_new_results_and_a_copy_does_not(tmp_path, others):
    folder, overrides = tmp_path, ["model.loss="]
    if others:
        (folder := tmp_path / "tables").mkdir()
        overrides.append(f"data.path={folder}")
    for number in range(others):
        (folder / f"{number}.txt").write_text("0")
    own.write(tmp_path, parts=PARTS)
    scores = []
    for labels, count in (SPOILED, 1), (MENDED, 1), (MENDED, 0):
        (folder / "labels.csv").write_text(labels)
        told, (trial,) = own.sweep(tmp_path, *overrides)
        assert f"{count} of 1 trials to run" in told
        assert "unnoticed" not in told
        scores.append(trial.metrics["top1"])
    assert scores[0] < 70
    assert scores[1:] == [100, 100]


def test_data_that_is_too_large_to_be_sure_of_says_what_it_reused(tmp_path, monkeypatch):
    def doubted(config, base):
        return fingerprint_data(config, base)._replace(doubt="only 9 samples were compared")

    monkeypatch.setattr("trimnorm.study.spec.identity.fingerprint_data", doubted)
    assert "compared" not in own.sweep(tmp_path)[0]
    told = " ".join(own.sweep(tmp_path, "seeds=[0, 1]")[0].split())
    assert "Reusing 1 trial, although a change could have gone unnoticed: only 9 samples" in told
    assert "To start afresh, delete" in told
