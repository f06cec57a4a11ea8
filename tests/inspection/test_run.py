import copy
import json
import random
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.inspection.helpers import gaussian_batches, has_hooks, kinds, planted_batches, small_net
from trimnorm.errors import UserError
from trimnorm.inspection import inspect
from trimnorm.layers import FilteredBatchNorm2d
from trimnorm.surgery import convert, status


def layers_of(model, batches, **options):
    return {each["name"]: each for each in inspect(model, batches, **options).to_dict()["layers"]}


class Calls(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return self.function(self, x)


class OwnRMSNorm(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("train", [False, True])
def test_looking_changes_nothing(train):
    model = convert(small_net())
    model[3].eval()
    before, modes = copy.deepcopy(model.state_dict()), [m.training for m in model.modules()]
    buffer, tallies = model[1].running_mean, status(model)
    loader = DataLoader(torch.cat(gaussian_batches()), 8, shuffle=True)
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]

    def forward(model, batch):
        return model(batch * random.random() * np.random.rand())

    inspect(model, loader, train=train, forward=forward)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[1].running_mean is buffer
    assert [m.training for m in model.modules()] == modes
    assert status(model) == tallies
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]
    np.testing.assert_equal(np.random.get_state()[1:3], states[2])


def test_a_model_offloaded_to_disk_gives_the_same_record(tmp_path):
    from accelerate import disk_offload

    model, batches = small_net().eval(), planted_batches()
    expected = inspect(model, batches).to_dict()
    disk_offload(model, tmp_path, execution_device="cpu")
    assert model[0].weight.is_meta
    assert inspect(model, batches).to_dict() == expected


def test_a_lazy_norm_keeps_fresh_statistics():
    norm = nn.LazyBatchNorm2d()
    inspect(norm, [5 + x for x in gaussian_batches()], train=True)
    torch.testing.assert_close(norm.state_dict(), nn.BatchNorm2d(3).state_dict())
    assert not has_hooks(norm)


def test_the_model_computes_the_same_while_inspected():
    model, batches, outputs = small_net().eval(), gaussian_batches(), []
    inspect(model, batches, layers="*", forward=lambda model, x: outputs.append(model(x)))
    assert torch.equal(torch.cat(outputs), torch.cat([model(x) for x in batches]))


def test_hooks_go_away_after_an_exception():
    model = small_net()
    with pytest.raises(RuntimeError, match="channels"):
        inspect(model, [*gaussian_batches(1), torch.ones(2, 5, 8, 8)], train=True)
    assert not has_hooks(model)
    assert model[1].num_batches_tracked == 0


def test_train_mode_normalises_by_the_batch():
    batches = [5 + x for x in gaussian_batches()]
    for train, mean in ((False, 5), (True, 0)):
        output = layers_of(nn.BatchNorm2d(3), batches, train=train)[""]["tensors"]["output"]
        assert output["mean"] == pytest.approx([mean] * 3, abs=0.1)


def test_norms_of_any_kind_are_watched_along_their_own_channels():
    model = nn.Sequential(
        nn.BatchNorm1d(4),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm1d(4),
        nn.ReLU(),
        nn.LayerNorm(6),
        nn.RMSNorm(6),
        OwnRMSNorm(6),
        nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    )
    found = inspect(model, gaussian_batches(1, (20, 4, 6))).to_dict()
    channels = {layer["name"]: layer["channels"] for layer in found["layers"]}
    assert channels == {"0": 4, "1": 4, "2": 4, "4": 6, "5": 6, "6": 6}
    assert found["layers_not_run"] == []


@pytest.mark.parametrize(
    "layers", ["Conv2d", "[04]", ["0", "4"], lambda name, module: isinstance(module, nn.Conv2d)]
)
def test_patterns_choose_other_layers(layers):
    assert list(layers_of(small_net(), gaussian_batches(1), layers=layers)) == ["0", "4"]


def test_an_in_place_activation_is_seen_before_and_after():
    layer = layers_of(nn.ReLU(inplace=True), gaussian_batches(), layers="ReLU")[""]
    assert layer["zero_fraction"] == 0
    assert layer["tensors"]["output"]["zero_fraction"] == pytest.approx(0.5, abs=0.03)


def test_each_float_tensor_of_a_nested_output_is_measured():
    model = Calls(lambda _, x: (x + 3, {"scaled": 2 * x, "mask": x > 0}, None))
    tensors = layers_of(model, gaussian_batches(), layers="*")[""]["tensors"]
    assert list(tensors) == ["output[0]", "output[1].scaled"]
    assert tensors["output[1].scaled"]["std"] == pytest.approx([2] * 3, abs=0.1)


def test_a_reused_layer_pools_its_calls_and_lists_an_input_once():
    model = Calls(lambda m, x: (m.act(x), m.act(x[..., :4]), m.act(x[:, :2])), act=nn.Tanh())
    layer = layers_of(model, planted_batches(), layers="act")["act"]
    assert layer["values"] == 24 * 3 * (64 + 32)
    assert layer["tensors"]["input (2 channels)"]["values"] == 24 * 2 * 64
    indices = [hit["index"] for hit in layer["top_inputs"]]
    assert indices[0] == 13
    assert len(set(indices)) == len(indices)


def test_sequence_first_tensors_are_traced_to_the_right_input():
    (x,) = gaussian_batches(1, (5, 30, 4))
    x[3, 17, 2] = 50
    model = Calls(lambda m, x: m.norm(x.transpose(0, 1)), norm=nn.LayerNorm(4))
    hit = layers_of(model, [x])["norm"]["top_inputs"][0]
    assert (hit["index"], hit["channel"], hit["position"]) == (3, 2, [17])


def test_a_detectors_batches_go_through_forward():
    batches = [(list(x), [{"boxes": torch.zeros(0, 4)}] * 8) for x in planted_batches()]
    found = inspect(nn.BatchNorm2d(3), batches, forward=lambda m, b: m(torch.stack(b[0]))).to_dict()
    assert found["layers"][0]["top_inputs"][0]["index"] == 13
    assert "13" in found["thumbnails"]


def test_the_tail_fraction_is_what_the_filter_drops():
    layer = FilteredBatchNorm2d(3, eps=0.5, threshold=1.5, target_std=4)
    batches = gaussian_batches()
    seen = layers_of(layer, batches, threshold=1.5)[""]["tail_fraction"]
    for x in batches:
        layer(x)
    assert seen == pytest.approx(status(layer)[0].dropped)


def test_the_layer_that_made_the_first_inf_is_named_even_if_unwatched():
    model, batches = small_net(), gaussian_batches()
    with torch.no_grad():
        model[4].weight.fill_(1e30)
    batches[1] *= 1e20
    found = inspect(model, batches)
    assert found.to_dict()["first_nonfinite"] == {"layer": "4", "tensor": "output", "batch": 1}
    assert kinds(found)["nonfinite"]["layers"] == ["4"]
    json.dumps(found.to_dict(), allow_nan=False)


def test_a_nan_in_the_data_is_not_blamed_on_a_layer():
    found = inspect(small_net(), [torch.full((4, 3, 8, 8), torch.nan)])
    assert "input already holds one" in kinds(found)["nonfinite"]["text"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 1}, "greater than 1"),
        ({"threshold": None}, "greater than 1"),
        ({"layers": ["1", "head*"]}, r"'head\*' matches no layer"),
        ({"formats": ["e5m9"]}, "cannot fit e5m9"),
        ({"batches": []}, "empty"),
        ({"batches": torch.ones(2, 3, 8, 8)}, "one tensor"),
        ({"batches": [{"image": torch.ones(2, 3, 8, 8)}]}, "forward="),
        ({"model": nn.Sequential(nn.ReLU())}, "is a norm layer"),
        ({"forward": lambda model, batch: None}, "was called"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(UserError, match=message):
        inspect(**{"model": small_net(), "batches": gaussian_batches(1), **options})


def test_a_dataclass_output_is_measured():
    model = nn.Identity()
    model.forward = make_dataclass("Output", ["logits"])
    assert list(layers_of(model, gaussian_batches(), layers="*")[""]["tensors"]) == [
        "output.logits"
    ]


@pytest.mark.parametrize("layers", [nn.Identity, nn.BatchNorm2d, 5])
def test_a_class_or_a_number_is_no_pattern(layers):
    with pytest.raises(UserError, match="must be patterns"):
        inspect(small_net(), gaussian_batches(), layers=layers)


def test_the_unsigned_format_is_not_fitted():
    with pytest.raises(UserError, match="signed formats"):
        inspect(small_net(), gaussian_batches(), formats=["float8_e5m3fnu"])
