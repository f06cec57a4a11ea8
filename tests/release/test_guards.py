"""Guards that commit 3876164 stored open with what they had learnt."""

import pytest
import torch
from torch.testing import assert_close

import trimnorm
from tests.release.stored import V1_EXTENDED, unpack

SETTINGS = {"images": {}, "table": {"channels": 3}, "traces": {"limit": 8, "channel_dim": -1}}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = unpack("guards", tmp_path_factory.mktemp("guards"), V1_EXTENDED)
    return lambda name, part: torch.load(folder / f"{name}.{part}.pt", weights_only=part != "whole")


def guard_keys(state):
    return {key[2:]: value for key, value in state.items() if key.startswith("0.")}


def assert_guards_as_it_did(guard, expected):
    assert torch.equal(guard.eval()(expected["input"]), expected["input"])
    repaired, then = guard(expected["bad input"]), expected["repaired"]
    assert torch.equal(guard.flagged, expected["flagged"])
    assert_close(repaired[2:], then[2:])  # a NaN gets the same centre
    assert repaired[1].abs().max() < 1.5 * then[1].abs().max()


@pytest.mark.parametrize("name", [*SETTINGS, "untaught"])
def test_a_pickled_model_keeps_its_guard_s_counts_and_outputs_and_trains_on(stored, name):
    model, expected = stored(name, "whole"), stored(name, "expected")
    assert [vars(guard) for guard in trimnorm.status(model).guards] == expected["status"]
    assert_guards_as_it_did(model[0], expected)
    assert_close(model.eval()(expected["input"]), expected["eval"])
    for _ in range(16):
        assert model.train()(expected["bad input"]).isfinite().all()
    assert model[0].state_dict().keys() == trimnorm.SampleGuard().state_dict().keys()


@pytest.mark.parametrize("name", [*SETTINGS, "untaught"])
def test_a_state_dict_loads_strictly(stored, name):
    guard = trimnorm.SampleGuard(**SETTINGS.get(name, {}))
    guard.load_state_dict(guard_keys(stored(name, "state")))
    assert guard.has_learnt == (name != "untaught")
    assert_guards_as_it_did(guard, stored(name, "expected"))
    stored(name, "whole").load_state_dict(stored(name, "state"))


@pytest.mark.parametrize("name", SETTINGS)
def test_the_state_of_an_ema_s_copy_loads_too(stored, name):
    state = guard_keys(stored(name, "state"))
    averaged = {key: 0.01 * x if x.is_floating_point() else x for key, x in state.items()}
    guard = trimnorm.SampleGuard(**SETTINGS[name])
    guard.load_state_dict(averaged)
    assert_guards_as_it_did(guard, stored(name, "expected"))
