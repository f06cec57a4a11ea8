"""State dicts and pickled models of both releases."""

import importlib
import pickle
import subprocess
import sys

import pytest
import timm.utils
import torch
from torch import nn

import trimnorm
from tests.release import models
from tests.release.stored import V1, V1_EXTENDED, unpack
from trimnorm.migrations.pickles import OLD_MODULES

pytestmark = pytest.mark.filterwarnings(f"ignore:{models.ADVICE}")

CASES = models.CASES | models.LATER_CASES
STORED = [(V1, name) for name in models.CASES] + [(V1_EXTENDED, name) for name in CASES]


def cases(*names):
    chosen = [(release, name) for release, name in STORED if name in names or not names]
    ids = [f"{release.name}-{name}" for release, name in chosen]
    return pytest.mark.parametrize(("release", "name"), chosen, ids=ids)


def assert_close(now, stored):
    # CPUs differ in the order of their sums.
    torch.testing.assert_close(now, stored, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {r: unpack("models", tmp_path_factory.mktemp("models"), r) for r in (V1, V1_EXTENDED)}


@pytest.fixture
def expected(folders, release, name):
    return torch.load(folders[release] / f"{name}.expected.pt")


@pytest.fixture
def model(folders, release, name):
    return torch.load(folders[release] / f"{name}.whole.pt", weights_only=False)


@cases()
def test_state_dict_loads_strictly_then_evaluates_and_trains_as_it_did(
    folders, release, name, expected
):
    model = CASES[name].build()
    model.load_state_dict(torch.load(folders[release] / f"{name}.state.pt"), strict=True)
    assert_close(models.evaluate(model, expected["input"]), expected["eval"])
    assert_close(models.train_step(model, expected["input"]), expected["step"])


@cases()
@pytest.mark.parametrize("saved_again", [False, True])
def test_pickle_is_still_fused_and_evaluates_and_trains_as_it_did(model, expected, saved_again):
    if saved_again:
        model = pickle.loads(pickle.dumps(model))
    assert models.activations(model, expected["input"]) == expected["activations"]
    assert_close(models.evaluate(model, expected["input"]), expected["eval"])
    assert_close(models.train_step(model, expected["input"]), expected["step"])


@cases()
def test_pickle_keeps_its_status_and_counts_on(model, expected):
    for record, stored in zip(trimnorm.status(model), expected["status"], strict=True):
        assert {key: getattr(record, key) for key in stored} == pytest.approx(stored)
    models.train_step(model, expected["input"])
    steps = [record.steps - 1 for record in trimnorm.status(model)]
    assert steps == [stored["steps"] for stored in expected["status"]]


@cases(*(CASES.keys() - {"by-hand"}))
def test_pickle_reverts_and_converts_again(name, model, expected):
    models.revert(model)
    assert b"trimnorm" not in pickle.dumps(model)
    assert models.activations(model, expected["input"]) == expected["reverted activations"]
    assert_close(models.evaluate(model, expected["input"]), expected["reverted eval"])
    CASES[name].convert(model)
    assert models.activations(model, expected["input"]) == expected["converted activations"]
    assert_close(models.train_step(model, expected["input"]), expected["converted step"])


@cases("by-hand")
def test_pickle_built_by_hand_reverts_to_the_same_function_under_new_keys(name, model, expected):
    x, step = expected["input"], expected["converted step"]
    assert_close(models.evaluate(models.revert(model), x), expected["reverted eval"])
    now = models.train_step(CASES[name].convert(model), x)
    now["state"] = {key.replace(".0.", "."): value for key, value in now["state"].items()}
    assert_close(now, step)


@cases("plain", "fused", "torchvision-blocks", "timm-blocks")
def test_pickle_still_notices_that_its_layers_are_replaced(model, expected):
    with pytest.raises(ValueError, match=r"convert_sync_batchnorm|activation="):
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    name, layer = next((n, m) for n, m in model.named_modules() if hasattr(m, "threshold"))
    model.set_submodule(name, nn.BatchNorm2d(layer.num_features))
    with pytest.raises(ValueError, match="has been replaced"):
        models.evaluate(model, expected["input"])


@cases("sync")
def test_synchronised_pickle_keeps_its_function_when_frozen(model, expected):
    assert [isinstance(m, nn.BatchNorm2d) for m in (model[0][1], model[1][2], model[2][1])] == [
        True,
        False,
        False,
    ]
    timm.utils.freeze(trimnorm.convert(model, threshold=2, sync=True))
    assert_close(models.evaluate(model, expected["input"]), expected["eval"])


@cases("plain", "by-hand", "scaled")
def test_pickle_keeps_its_variance_floor(model, name):
    floors = {m.variance_floor for m in model.modules() if hasattr(m, "threshold")}
    assert floors == {0.5 if name == "scaled" else 0}


@cases("fused")
@pytest.mark.parametrize("part", [slice(2), slice(2, None)])
def test_reverting_a_slice_through_a_pair_keeps_both_functions(model, expected, part):
    x, piece = expected["input"], model.eval()[0][part]
    before = piece(x)
    assert_close(trimnorm.revert(piece)(x), before)
    assert_close(models.evaluate(model, x), expected["eval"])
    assert_close(models.evaluate(trimnorm.revert(model), x), expected["eval"])


@pytest.mark.parametrize(("release", "name"), [(V1, "fused")])
def test_replacing_a_first_release_activation_raises_and_the_advice_works(folders, model, expected):
    x, stock = expected["input"], torch.load(folders[V1] / "fused.whole.pt", weights_only=False)
    trimnorm.revert(stock)[0][2] = model[0][2] = nn.Tanh()
    with pytest.raises(ValueError, match=r"activation '0\.2' has been moved or replaced"):
        models.evaluate(model, x)
    assert_close(models.evaluate(CASES["fused"].convert(model), x), models.evaluate(stock, x))


def test_every_old_name_leads_to_something():
    for path, names in OLD_MODULES.items():
        module = importlib.import_module(path)
        assert all(callable(getattr(module, name)) for name in names)
        assert not hasattr(module, "__file__")


@pytest.mark.slow
def test_plain_torch_load_opens_every_pickle_in_a_new_process_and_patches_nothing(folders):
    program = """
import pathlib, sys, torch
setstate = torch.nn.Module.__setstate__
paths = [path for folder in sys.argv[2:] for path in pathlib.Path(folder).glob("*.whole.pt")]
assert len(paths) == int(sys.argv[1])
__import__("trimnorm.surgery.owners")  # as a pickle does that starts with this old path
for path in paths:
    expected = torch.load(str(path).replace(".whole.", ".expected."))
    output = torch.load(path, weights_only=False).eval()(expected["input"])
    torch.testing.assert_close(output, expected["eval"], rtol=1e-4, atol=1e-5)
assert torch.nn.Module.__setstate__ is setstate
"""
    subprocess.run([sys.executable, "-c", program, str(len(STORED)), *folders.values()], check=True)
