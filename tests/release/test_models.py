"""State dicts and pickled models of the first release."""

import pickle

import pytest
import torch
from torch import nn

import trimnorm
from tests.release import models
from tests.release.stored import unpack

pytestmark = pytest.mark.filterwarnings(f"ignore:{models.ADVICE}")


def assert_close(now, stored):
    # CPUs differ in the order of their sums.
    torch.testing.assert_close(now, stored, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack("models", tmp_path_factory.mktemp("models"))


@pytest.fixture(params=models.CASES)
def name(request):
    return request.param


@pytest.fixture
def expected(folder, name):
    return torch.load(folder / f"{name}.expected.pt")


@pytest.fixture
def model(folder, name):
    return torch.load(folder / f"{name}.whole.pt", weights_only=False)


def test_state_dict_loads_strictly_then_evaluates_and_trains_as_it_did(folder, name, expected):
    model = models.CASES[name].build()
    model.load_state_dict(torch.load(folder / f"{name}.state.pt"), strict=True)
    assert_close(models.evaluate(model, expected["input"]), expected["eval"])
    assert_close(models.train_step(model, expected["input"]), expected["step"])


def test_pickle_is_still_fused_and_evaluates_and_trains_as_it_did(model, expected):
    assert models.activations(model, expected["input"]) == expected["activations"]
    assert_close(models.evaluate(model, expected["input"]), expected["eval"])
    assert_close(models.train_step(model, expected["input"]), expected["step"])


def test_pickle_keeps_its_status_and_counts_on(model, expected):
    for record, stored in zip(trimnorm.status(model), expected["status"], strict=True):
        assert {key: getattr(record, key) for key in stored} == pytest.approx(stored)
    models.train_step(model, expected["input"])
    steps = [record.steps - 1 for record in trimnorm.status(model)]
    assert steps == [stored["steps"] for stored in expected["status"]]


def test_pickle_reverts_and_converts_again(name, model, expected):
    models.revert(model)
    assert b"trimnorm.layers" not in pickle.dumps(model)
    assert b"trimnorm.surgery" not in pickle.dumps(model)
    assert models.activations(model, expected["input"]) == expected["reverted activations"]
    assert_close(models.evaluate(model, expected["input"]), expected["reverted eval"])
    models.CASES[name].convert(model)
    assert models.activations(model, expected["input"]) == expected["converted activations"]
    assert_close(models.train_step(model, expected["input"]), expected["converted step"])


@pytest.mark.parametrize("name", ["plain", "fused", "torchvision-blocks", "timm-blocks"])
def test_pickle_still_notices_that_its_layers_are_replaced(model, expected):
    nn.SyncBatchNorm.convert_sync_batchnorm(model)
    with pytest.raises(ValueError, match="has been replaced"):
        models.evaluate(model, expected["input"])


@pytest.mark.parametrize(("name", "floor"), [("plain", 0), ("by-hand", 0), ("scaled", 0.5)])
def test_pickle_keeps_its_variance_floor(model, floor):
    assert {m.variance_floor for m in model.modules() if hasattr(m, "threshold")} == {floor}
