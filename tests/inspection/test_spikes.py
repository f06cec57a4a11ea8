"""Which steps are spikes, and what a spike says of its batch."""

import pytest
import torch
from torch import nn

from tests.inspection.helpers import gaussian_batches, kinds
from trimnorm.inspection import watch
from trimnorm.inspection.measure import suspects
from trimnorm.inspection.reporting.page import render_inspection


def watched(batches, losses=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16))
    ids = torch.empty(32, dtype=torch.long)  # reused, as a loader may
    with watch(model) as watcher:
        for step, x in enumerate(batches):
            watcher.label(ids=ids.copy_(1000 + 32 * step + torch.arange(32)))
            model(x).sum().backward()
            if losses is not None:
                watcher.loss(losses[step])
    return watcher


def rows(steps):
    return gaussian_batches(steps, (32, 8))


def spike_steps(watcher):
    return [spike["step"] for spike in watcher.result().to_dict()["all_spikes"]]


@pytest.mark.parametrize(("first", "period"), [(0, 5), (4, 5), (1, 3)])
def test_frequent_spikes_do_not_become_the_usual_level(first, period):
    batches, loud = rows(200), range(first, 200, period)
    for step in loud:
        batches[step] *= 1000
    record = watched(batches).result().to_dict()
    expected = [step for step in loud if step >= 5]  # the first five set the level
    assert [spike["step"] for spike in record["all_spikes"]] == expected
    assert record["spike_count"] == len(expected)
    assert [each["index"] for each in record["suspects"]] == [
        32 * step + row for step in loud for row in range(32)
    ]


def test_a_lasting_change_of_level_soon_stops_being_a_spike():
    batches = [x * (100 if step >= 40 else 1) for step, x in enumerate(rows(100))]
    batches[50] *= 100
    assert spike_steps(watched(batches)) == [40, 41, 42, 43, 50]


def test_a_spike_has_the_ids_of_its_batch_and_names_the_suspects_among_them():
    batches = rows(12)
    batches[8][3] *= 100
    batches[10][5, 0] = torch.nan
    watcher = watched(batches)
    loud, broken = watcher.spikes
    assert loud.ids == list(range(1256, 1288))
    assert [(each["id"], each["reason"]) for each in loud.suspects + broken.suspects] == [
        ("1259", "too large"),
        ("1325", "not finite"),
    ]
    assert watcher.result().to_dict()["spikes"][0]["suspects"] == loud.suspects
    assert "Suspect in its batch: id 1259" in kinds(watcher.result())["spikes"]["text"]


def test_a_jump_or_a_nan_in_the_loss_is_a_spike():
    losses = [1.0] * 12
    losses[7], losses[10] = torch.tensor(1e5, requires_grad=True), torch.tensor([1, torch.nan])
    watcher = watched(rows(12), losses)
    assert [(s.step, s.tensor, s.nonfinite) for s in watcher.spikes] == [
        (7, "loss", 0),
        (10, "loss", 1),
    ]
    found = kinds(watcher.result())
    assert "The first is in the loss, in step 10" in found["nonfinite"]["text"]
    assert "float16_overflow" not in found  # the loss is no activation
    assert found["gaussian"]["title"] == "Nothing needs filtering in the sampled steps"
    assert 'aria-label="Loss by step"' in render_inspection(watcher.result().to_dict())


def test_a_loss_that_is_noisy_over_decades_has_few_spikes():
    losses = gaussian_batches(1, (200,))[0].mul(1.5).exp()
    # By its own upper decile, chance makes about 2 of these a spike; by its median, 28.
    assert len(spike_steps(watched(rows(200), losses))) <= 6


def test_inputs_on_an_accelerator_are_summarised_without_reading_anything_back(monkeypatch):
    # A meta tensor has no values, so any wait for one raises. As a rule it is skipped for that.
    monkeypatch.setattr(suspects, "float_tensors", iter)
    x = torch.empty(4, 3, 8, 8, device="meta")
    assert suspects.Screener(nn.Identity()).summarise(x, {}).is_meta
