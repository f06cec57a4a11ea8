"""What the inspector tells a user whose data hold bad samples."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trimnorm
from tests.inspection.helpers import gaussian_batches, kinds
from trimnorm import SampleGuard, add_guard, convert, inspect, status, watch


def loud_traces():
    torch.manual_seed(0)
    x = torch.randn(2048, 3, 64)
    x[::100] *= 100
    model = nn.Sequential(nn.Conv1d(3, 16, 5), nn.BatchNorm1d(16))
    return model, x, 64, list(range(0, 2048, 100))


def marked_rows():
    torch.manual_seed(0)
    x, bad = torch.randn(1024, 8), [5, 6, 300, 301, 700, 701]
    x[bad, 2] = -9999
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32)), x, 32, bad


@pytest.mark.parametrize("case", [loud_traces, marked_rows])
@pytest.mark.parametrize("filtered", [False, True])
def test_a_few_bad_samples_are_named_and_get_the_guard_not_the_filter(case, filtered):
    model, x, size, bad = case()
    found = inspect(convert(model) if filtered else model, x.split(size))
    assert [(s["index"], s["reason"]) for s in found.to_dict()["suspects"]] == [
        (index, "too large") for index in bad
    ]
    summary = " ".join(str(found).split())
    assert sum(f"input {index} too large" in summary for index in bad) >= 6
    assert "trimnorm.add_guard(model, batches)" in summary
    for wrong in ("many inputs", "gaussian", "Nothing needs", "threshold=", "Keep filtering"):
        assert wrong not in summary


def test_the_printed_guard_catches_the_suspects():
    model, x, size, bad = marked_rows()
    names = {"trimnorm": trimnorm, "model": model, "batches": x.split(size)}
    exec(kinds(inspect(model, x.split(size)))["suspects"]["code"], names)
    names["model"](x)
    assert names["guard"].flagged.nonzero().flatten().tolist() == bad


def test_the_printed_guard_has_the_layout_of_the_inputs():
    model, x = nn.Linear(12, 4), torch.randn(256, 10, 12)
    x[::50, :, 7] *= 200
    names = {"trimnorm": trimnorm, "model": model, "batches": x.split(64)}
    exec(kinds(inspect(model, x.split(64)))["suspects"]["code"], names)
    model(x)
    assert names["guard"].channel_dim in (-1, 2)
    assert names["guard"].flagged.nonzero().flatten().tolist() == list(range(0, 256, 50))


def test_a_watcher_sees_the_suspects_before_an_attached_guard_repairs_them():
    model, x, size, bad = marked_rows()
    add_guard(model, x.split(size))
    with watch(model) as watcher:
        for batch in x.split(size):
            model(batch).sum().backward()
    found = watcher.result()
    assert [each["index"] for each in found.to_dict()["suspects"]] == bad
    assert kinds(found)["suspects"]["level"] == "note"


def test_a_bad_loss_or_a_spike_in_sound_batches_gets_the_step_guard():
    model, x, size, _ = marked_rows()
    with watch(model) as watcher:
        for step, batch in enumerate(torch.randn_like(x).split(size)):
            loss = model(batch).square().mean() * (torch.nan if step == 9 else 1)
            watcher.loss(loss)
            loss.backward()
    found = kinds(watcher.result())
    names = {"trimnorm": trimnorm, "model": model, "criterion": nn.MSELoss(), "x": x[:4]}
    names |= {"optimizer": torch.optim.SGD(model.parameters()), "y": torch.zeros(4, 32)}
    names["y"][0] = torch.nan
    exec(found["nonfinite"]["code"], names)
    assert names["loss"].isfinite()
    assert "trimnorm.StepGuard(" in found["spikes"]["code"]


def test_inputs_a_little_too_large_come_with_a_doubt_and_a_marker_without():
    model, x, size, _ = marked_rows()
    (loud,) = gaussian_batches(1, (200, 3, 8, 8))
    loud[7] *= 9
    assert "heavy tails" in kinds(inspect(nn.BatchNorm2d(3), [loud]))["suspects"]["text"]
    assert "look at some" not in kinds(inspect(model, x.split(size)))["suspects"]["text"]


@pytest.mark.parametrize("shuffled_pairs", [False, True])
def test_the_printed_reestimate_gives_the_statistics_of_the_sound_samples(shuffled_pairs):
    model, x, size, bad = marked_rows()
    batches = x.split(size)
    if shuffled_pairs:
        batches = DataLoader(TensorDataset(x, torch.zeros(len(x))), size, shuffle=True)
    model(x)
    exec(kinds(inspect(model, batches))["reestimate"]["code"], {"model": model, "batches": batches})
    sound = model[0](x[[i for i in range(len(x)) if i not in bad]]).detach()
    torch.testing.assert_close(model[1].running_var, sound.var(0), rtol=0.03, atol=0)


def test_no_code_is_printed_for_batches_that_it_could_not_run_on():
    model, x, size, _ = marked_rows()
    found = inspect(model, [{"x": b} for b in x.split(size)], forward=lambda m, b: m(b["x"]))
    assert "update_bn" in kinds(found)["reestimate"]["action"]
    assert kinds(found)["reestimate"]["code"] is None


def test_no_code_is_printed_that_would_read_a_generator_again():
    model, x, size, _ = marked_rows()
    assert kinds(inspect(model, iter(x.split(size))))["reestimate"]["code"] is None


@pytest.mark.parametrize(("limit", "gets_past"), [(6, False), (1e9, True)])
def test_a_watcher_tells_whether_the_guards_limit_lets_the_suspects_past(limit, gets_past):
    model = nn.Sequential(SampleGuard(limit), marked_rows()[0])
    batches = gaussian_batches(10, (32, 8))
    batches[8][0] *= 100
    with watch(model) as watcher:
        for x in batches:
            model(x).sum().backward()
    found = kinds(watcher.result())
    assert ("got past it" in found["suspects"]["action"]) == gets_past
    assert found["suspects"]["level"] == ("bad" if gets_past else "note")
    if gets_past:
        assert "suspects first" in found["spikes"]["action"]


def test_a_guarded_model_is_told_what_its_guard_catches_and_keeps_its_counts():
    model, x, size, _ = marked_rows()
    x[9, 0] = torch.nan
    model = nn.Sequential(SampleGuard(), model)
    fresh = kinds(inspect(model, x.split(size)))["suspects"]
    assert "shrinks nothing until" in fresh["action"]
    assert fresh["code"] is None

    model(x)
    before = status(model).guards, copy.deepcopy(model.state_dict())
    found = kinds(inspect(model, x.split(size), train=True))
    assert "shrank 6 and repaired 1" in found["suspects"]["text"]
    assert {finding["level"] for finding in found.values()} <= {"good", "note"}
    assert status(model).guards == before[0]
    torch.testing.assert_close(model.state_dict(), before[1], rtol=0, atol=0)


def test_the_guard_is_not_offered_for_inputs_that_it_would_let_pass():
    batches = gaussian_batches()
    batches[1][2] /= 255
    advice = kinds(inspect(nn.BatchNorm2d(3), batches))["suspects"]
    assert advice["code"] is None
    assert "lets small inputs pass" in advice["action"]
