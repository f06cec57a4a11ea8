"""The key `compress`, and the peak memory in a trial's record."""

import pytest

from tests.study.studies import FAULTY, plan, train
from trimnorm.errors import UserError
from trimnorm.study.training.signals import Stopped

DEEP = "train.batch_size=32", "model.name=resnet18-32", "model.width=0.125"


def test_compression_lowers_the_peak_and_leaves_the_first_loss(tmp_path):
    stock, eight, four = (
        train(tmp_path, *DEEP, "train.steps=2", f"arms.control.compress={bits}")
        for bits in (0, 8, 4)
    )
    assert four.peak_memory <= eight.peak_memory < 0.6 * stock.peak_memory
    assert stock.history[0] == eight.history[0] == four.history[0]
    assert eight.weights_sha256 != stock.weights_sha256
    assert eight.metrics["val_loss"] == pytest.approx(stock.metrics["val_loss"], rel=0.01)


def test_the_peak_of_a_linear_model_is_that_of_its_tensors(tmp_path):
    record = train(tmp_path, "model.name=faulty:without_norms", "model.width=")
    weights, batch = 4 * (784 + 1) * 10, 4 * 16 * 784
    # The weights, their momentum and their gradients; the rest is a few rows of logits.
    assert record.peak_memory == pytest.approx(3 * weights + batch, rel=0.03)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_compressed_trial_resumes_to_the_same_bits_and_peak(tmp_path, monkeypatch, bits):
    overrides = *FAULTY, f"train.compress={bits}", "data.train_limit=512", "train.batch_size=256"
    unbroken = train(tmp_path, *overrides, out="unbroken")
    monkeypatch.setenv("FAULT", "SIGTERM@1")
    with pytest.raises(Stopped):
        train(tmp_path, *overrides)
    monkeypatch.delenv("FAULT")
    resumed = train(tmp_path, *overrides)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.peak_memory == unbroken.peak_memory
    assert resumed.weights_sha256 != train(tmp_path, *overrides, "train.compress=0").weights_sha256


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["arms.control.compress=16"], "compress must be 0, 4 or 8, got 16"),
        (["arms.control.compress=true"], "compress must be 0, 4 or 8"),
        (["arms.control.compress=8", "train.compile=true"], "both compress and compile"),
    ],
)
def test_a_wrong_use_of_compress_is_refused(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(tmp_path, *overrides)
