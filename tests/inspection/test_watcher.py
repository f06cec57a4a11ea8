import copy
import io
import json
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.inspection.helpers import gaussian_batches, has_hooks, kinds, small_net
from trimnorm.errors import UserError
from trimnorm.inspection import watch
from trimnorm.inspection.measure.passes import extremes
from trimnorm.inspection.measure.spikes import MOST_SPIKES


def train(model, batches, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in batches:
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def watched(batches, model=None, scaler=None, **options):
    model = model or small_net()
    with watch(model, scaler=scaler, **options) as watcher:
        train(model, batches, scaler)
    return watcher


def series(timeline, layer, tensor):
    return next(s for s in timeline["series"] if (s["layer"], s["tensor"]) == (layer, tensor))


def test_watching_changes_nothing():
    ends = []
    for watching in (False, True):
        model = small_net()
        with watch(model, every=2, layers="*") if watching else nullcontext():
            train(model, gaussian_batches(5))
        ends.append(
            (model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state())
        )
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_spike_between_two_full_samples_is_kept_with_its_batch_and_past():
    batches = gaussian_batches(25)
    batches[14][3] *= 100
    buffer = torch.empty_like(batches[0])
    watcher = watched((buffer.copy_(x) for x in batches), every=10)
    (spike,) = watcher.spikes
    assert (spike.step, spike.layer, spike.tensor) == (14, "1", "input")
    assert torch.equal(spike.args[0], batches[14])
    record = watcher.result().to_dict()
    assert (record["steps"], record["batches"]) == (25, 3)
    assert record["layers"][0]["max_z"] < 6  # the full samples never saw it
    (kept,) = record["spikes"]
    assert kept["timeline"]["steps"] == list(range(15))
    assert series(kept["timeline"], "1", "input")["peak"][-1] == spike.peak
    assert kept["inputs"][0]["row"] == 3
    assert "At step 14" in kinds(watcher.result())["spikes"]["text"]


def test_steady_training_has_no_spike():
    assert "no_spikes" in kinds(watched(gaussian_batches(40)).result())


def test_history_and_spikes_are_bounded():
    batches = gaussian_batches(150, (4, 3, 6, 6))
    for order, step in enumerate(range(12, 150, 12)):
        batches[step] *= 50 * 2**order
    watcher = watched(batches, history=10)
    record = watcher.result().to_dict()
    assert record["timeline"]["steps"] == list(range(140, 150))
    assert record["spike_count"] >= 12
    assert len(watcher.spikes) == MOST_SPIKES
    assert (watcher.spikes[0].step, watcher.spikes[-1].step) == (12, 144)


def test_a_divergence_is_one_spike_at_its_first_layer():
    batches = gaussian_batches(6)
    batches[2][0, 0, 0, 0] = torch.nan
    record = watched(batches, every=2).result().to_dict()
    assert record["first_nonfinite"] == {"layer": "1", "tensor": "input", "batch": 2}
    assert record["spike_count"] == 1
    assert series(record["timeline"], "1", "input")["nonfinite"][:3] == [0, 0, 4]
    json.dumps(record, allow_nan=False)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.InstanceNorm2d])
def test_the_gradient_is_that_of_the_output_before_an_in_place_activation(norm):
    (x,) = gaussian_batches(1)
    model = nn.Sequential(norm(3, affine=True), nn.ReLU(inplace=True))
    expected = (2 * model(x) / x.numel()).detach().double()
    gradient = watched([x], model).result().to_dict()["layers"][0]["tensors"]["gradient"]
    assert gradient["std"] == pytest.approx(expected.std((0, 2, 3), correction=0).tolist())
    assert gradient["zero_fraction"] == (expected == 0).double().mean()


def test_gradients_are_unscaled_and_a_growing_scale_is_no_spike():
    scaler = torch.amp.GradScaler("cpu", growth_factor=16, growth_interval=7)
    plain, scaled = (
        watched(gaussian_batches(10), scaler=each, every=8).result().to_dict()
        for each in (None, scaler)
    )
    assert scaled["spikes"] == []
    assert scaled["timeline"] == plain["timeline"]
    assert scaled["layers"] == plain["layers"]


def test_a_scalers_own_overflow_is_no_spike():
    model, scaler = small_net(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    with watch(model, scaler=scaler) as watcher, torch.autocast("cpu", torch.float16):
        train(model, gaussian_batches(8), scaler)
    record = watcher.result().to_dict()
    assert scaler.get_scale() < 2.0**22
    assert record["scaler_overflows"] > 0
    assert (record["spikes"], record["first_nonfinite"]) == ([], None)


def test_validation_passes_and_copies_are_not_steps():
    model, batches = small_net(), gaussian_batches()
    with watch(model, every=1) as watcher:
        for x in batches:
            train(model, [x])
            with torch.no_grad():
                model(100 * x)
            model.eval()(100 * x)
            copy.deepcopy(model.train())(100 * x)
    record = watcher.result().to_dict()
    assert (record["steps"], record["layers"][0]["values"]) == (3, 24 * 4 * 36)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_counts_once(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[1], self[0](x), use_reentrant=reentrant)

    model = Checkpointed(nn.Conv2d(3, 3, 1), nn.GroupNorm(1, 3))
    (layer,) = watched(gaussian_batches(1), model).result().to_dict()["layers"]
    assert layer["values"] == layer["tensors"]["gradient"]["values"] == 8 * 3 * 64


@pytest.mark.parametrize("checkpointed", [False, True])
def test_forward_passes_that_share_a_backward_pass_each_get_their_gradient(checkpointed):
    class Model(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            return checkpoint(self[1], x, use_reentrant=True) if checkpointed else self[1](x)

    model, (a, b) = Model(nn.Conv2d(3, 3, 1), nn.GroupNorm(1, 3)), gaussian_batches(2)
    with watch(model) as watcher:
        (100 * model(a).sum() + model(b).sum()).backward()
    assert series(watcher.result().to_dict()["timeline"], "1", "gradient")["peak"] == [100, 1]


def test_labels_and_ids_name_the_inputs_of_full_samples():
    model, batches = nn.BatchNorm2d(3), gaussian_batches(3)
    batches[2][1, 0, 0, 0] = 40
    with watch(model, every=2) as watcher:
        for step, x in enumerate(batches):
            watcher.label(torch.arange(8), [f"{step}-{row}" for row in range(8)])
            train(model, [x])
    hit = watcher.result().to_dict()["layers"][0]["top_inputs"][0]
    assert (hit["index"], hit["id"], hit["label"]) == (17, "2-1", 1)


def test_extremes_on_an_accelerator_read_nothing_back():
    # A meta tensor has no values, so any wait for one raises.
    assert all(each.is_meta for each in extremes(torch.empty(2, 3, 4, 4, device="meta")))


def test_hooks_go_away_after_an_exception_and_the_result_stays():
    model = small_net()
    with pytest.raises(RuntimeError, match="channels"), watch(model) as watcher:
        train(model, [*gaussian_batches(1), torch.ones(2, 5, 8, 8)])
    assert not has_hooks(model)
    assert len(watcher.result().to_dict()["layers"]) == 2


def test_mistakes_are_named():
    with pytest.raises(UserError, match="every counts steps"):
        watch(small_net(), every=0)
    with pytest.raises(UserError, match="no training step"):
        watched(gaussian_batches(1), small_net().eval()).result()


def test_a_loss_of_the_wrong_type_is_named():
    with pytest.raises(UserError, match="a tensor or a number, got dict"):
        watch(small_net()).loss({"box": 1.0})


def test_a_batch_of_three_sequences_is_not_taken_for_an_image():
    watcher = watched(gaussian_batches(2, (3, 20, 4)), nn.LayerNorm(4), every=1)
    assert watcher.result().to_dict()["inputs"] == 6


def test_a_compiled_model_is_watched():
    model = small_net()
    with watch(model) as watcher:
        train(torch.compile(model, backend="eager"), gaussian_batches(2))
    record = watcher.result().to_dict()
    assert record["steps"] == 2
    assert list(record["layers"][0]["tensors"]) == ["output", "gradient"]


def test_a_spike_past_float16_counts_against_that_format():
    batches = gaussian_batches(3)
    batches[1] *= 1e6
    assert kinds(watched(batches).result())["float16_overflow"]["layers"] == ["1"]


def test_a_spike_past_float8_counts_against_that_format():
    batches = gaussian_batches(9)
    batches[7] *= 1000
    assert kinds(watched(batches).result())["float8_scale"]["layers"] == ["1"]


def test_a_watched_model_and_its_copies_can_be_saved_whole():
    model, x = small_net(), gaussian_batches(1)[0]
    with watch(model) as watcher:
        train(model, [x])
        for each in (model, copy.deepcopy(model)):
            file = io.BytesIO()
            torch.save(each, file)
            assert b"trimnorm" not in file.getvalue()
            loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            assert torch.equal(loaded.eval()(x), model.eval()(x))
            loaded.train()(x)
    assert watcher.result().to_dict()["steps"] == 1


def test_a_scaler_does_not_hide_a_loss_that_stays_nan():
    model, scaler = small_net(), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch(model, scaler=scaler) as watcher:
        for x in gaussian_batches(6):
            scaler.scale(model(x).sum() * torch.nan).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [(spike.step, spike.tensor) for spike in watcher.spikes] == [(3, "gradient")]
    assert "nonfinite" in kinds(watcher.result())
