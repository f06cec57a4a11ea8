import re

import pytest
import torch
from torch import nn

from tests.inspection.helpers import gaussian_batches, kinds, planted_batches
from trimnorm import surgery
from trimnorm.inspection import inspect
from trimnorm.layers import FilteredBatchNorm2d


@pytest.mark.parametrize("threshold", [2, 4])
@pytest.mark.parametrize("shape", [(8, 4, 30), (32, 256, 1)])
def test_a_gaussian_model_needs_nothing(threshold, shape):
    found = kinds(inspect(nn.BatchNorm1d(shape[1]), gaussian_batches(40, shape), threshold))
    assert found["gaussian"]["title"] == "Nothing needs filtering"
    assert {finding["level"] for finding in found.values()} == {"good"}


@pytest.mark.filterwarnings("ignore:.*calibrate")
def test_the_advice_converts_just_the_layer_with_planted_outliers():
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Hardtanh(), nn.BatchNorm2d(3))
    batches = planted_batches()
    advice = kinds(inspect(model, batches))["convert"]
    assert advice["layers"] == ["0"]
    assert "threshold=2.0" in advice["code"]
    exec(advice["code"], {"trimnorm": surgery, "model": model, "batches": batches})
    assert [type(model[0]), type(model[2])] == [FilteredBatchNorm2d, nn.BatchNorm2d]
    after = kinds(inspect(model, batches))
    assert "already_filtered" in after
    assert "convert" not in after


def test_outliers_too_few_to_matter_need_nothing():
    batches = gaussian_batches(1, (64, 3, 16, 16))
    batches[0][0, 0, 0, 0] = 10
    assert "mild_outliers" in kinds(inspect(nn.BatchNorm2d(3), batches))


def test_tails_that_a_network_makes_of_sound_inputs_get_no_warning():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.Softshrink(1.8), nn.BatchNorm2d(4), nn.LayerNorm(8)
    )
    found = inspect(model, gaussian_batches(6))
    assert kinds(found)["own_tails"]["layers"]
    assert {finding["level"] for finding in kinds(found).values()} <= {"good", "note"}
    assert not re.search("convert|mend", str(found), re.IGNORECASE)


def test_equal_outliers_that_hide_each_other_in_their_batch_are_not_gaussian():
    x = gaussian_batches(1, (1024, 4))[0]
    x[[5, 6, 300, 301], 2] = -9999
    (layer,) = inspect(nn.BatchNorm1d(4), x.split(32)).to_dict()["layers"]
    assert layer["max_z"] < 4
    assert layer["verdict"] == "swayed"


def test_a_layer_that_cannot_be_converted_gets_other_advice():
    found = kinds(inspect(nn.InstanceNorm2d(3), planted_batches()))
    assert "other_outliers" in found
    assert "convert" not in found


def test_flat_channels_are_told_from_ordinary_ones_with_a_huge_outlier():
    (x,) = gaussian_batches(1, (8, 5, 8, 8))
    x[:, 0] = 7
    x[:, 1] *= 0.01
    x[0, 1:3, 0, 0] = 1000
    found = inspect(nn.BatchNorm2d(5), [x])
    layer = found.to_dict()["layers"][0]
    assert (layer["dead"], layer["nearly_constant"]) == ([0], [1])
    assert layer["kurtosis"][0] is None
    assert "convert" not in kinds(found)  # that input is a suspect


def test_batches_too_small_to_show_outliers_get_no_clean_bill():
    found = kinds(inspect(nn.BatchNorm1d(3), gaussian_batches(5, (16, 3))))
    assert "small_batches" in found
    assert "gaussian" not in found


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (1, {"float16_fits", "float8_fits"}),
        (1e5, {"float16_overflow", "float8_scale"}),
        (1e-7, {"float16_underflow", "float8_scale"}),
    ],
)
def test_format_advice_follows_the_scale(scale, expected):
    found = kinds(inspect(nn.BatchNorm2d(3), [torch.cat(gaussian_batches()) * scale]))
    assert {kind for kind in found if kind.startswith("float")} == expected


@pytest.mark.parametrize(
    ("rows", "title"),
    [(range(3), "a few inputs"), (range(20), "one class"), (range(0, 80, 4), "many inputs")],
)
def test_outliers_are_put_down_to_inputs_to_a_class_or_to_neither(rows, title):
    (x,) = gaussian_batches(1, (80, 1, 8, 8))
    x[list(rows), 0, 0, 0] = 30
    found = kinds(inspect(nn.BatchNorm2d(1), [(x, torch.arange(80) // 20)]))
    assert found["causes"]["title"].endswith(title)


@pytest.mark.filterwarnings("ignore:.*calibrate")
def test_the_advice_lists_no_layers_when_it_means_all():
    model, batches = nn.Sequential(nn.BatchNorm2d(3)), planted_batches()
    advice = kinds(inspect(model, batches))["convert"]
    assert advice["text"].startswith("In layer 0, ")
    assert "layers" not in advice["code"]
    exec(advice["code"], {"trimnorm": surgery, "model": model, "batches": batches})
    assert isinstance(model[0], FilteredBatchNorm2d)


def test_outliers_in_each_of_a_handful_of_inputs_blame_none():
    (x,) = gaussian_batches(1, (5, 1, 30, 30))
    x[:, 0, 0, 0] = 20
    assert "Too few inputs" in kinds(inspect(nn.BatchNorm2d(1), [x]))["causes"]["title"]


def test_one_outlier_in_sound_data_is_not_put_down_to_its_input():
    (x,) = gaussian_batches(1, (80, 1, 8, 8))
    x[3, 0, 0, 0] = 12
    assert "Too few inputs" in kinds(inspect(nn.BatchNorm2d(1), [x]))["causes"]["title"]


def test_no_format_is_said_to_fit_an_inf():
    batches = gaussian_batches()
    batches[0][0, 0, 0, 0] = torch.inf
    assert not {"float16_fits", "float8_fits"} & kinds(inspect(nn.BatchNorm2d(3), batches)).keys()
