import csv
import html
import json

import pytest
import torch
from torch import nn

from tests.inspection.helpers import gaussian_batches, kinds
from trimnorm.inspection import inspect
from trimnorm.inspection.measure import suspects
from trimnorm.inspection.reporting.page import render_inspection

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def noise(*shape):
    return gaussian_batches(1, shape)[0]


def suspects_in(batches, **options):
    return inspect(nn.Identity(), batches, layers="*", **options).to_dict()["suspects"]


def reasons_in(batches, **options):
    return {each["index"]: each["reason"] for each in suspects_in(batches, **options)}


def spoiled_images():
    x = noise(40, 3, 8, 8)
    x[0] *= 100
    x[17] /= 255
    x[33, 1, 2, 3] = torch.nan
    return x


SPOILED = {0: "too large", 17: "too small", 33: "not finite"}


@pytest.mark.parametrize("size", [1, 8, 40])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_suspects_do_not_depend_on_the_batches_which_are_read_once(size, dtype):
    assert reasons_in(iter(spoiled_images().to(dtype).split(size))) == SPOILED


def test_sizes_are_over_the_typical_one():
    x = spoiled_images().double().nan_to_num()
    by_channel = x.square().mean((2, 3)).sqrt()
    sizes = (by_channel / by_channel.median(0).values).square().mean(1).sqrt()
    found = [each["size"] for each in suspects_in(spoiled_images().split(8))]
    assert found == pytest.approx(sizes[[0, 17, 33]].tolist(), rel=0.02)


def test_a_first_batch_that_is_wholly_bad_is_named_whole():
    batches = gaussian_batches(3)
    batches[0] *= 255
    assert reasons_in(batches) == dict.fromkeys(range(8), "too large")


@pytest.mark.parametrize("normalised", [False, True])
@pytest.mark.parametrize("divisor", [8, 255, float("inf")])
def test_a_dimmed_image_is_too_small_with_or_without_normalisation(normalised, divisor):
    x = noise(30, 3, 8, 8).sigmoid()
    x[::3] /= divisor
    x = (x - MEAN) / STD if normalised else x
    assert reasons_in(x.split(8)) == dict.fromkeys(range(0, 30, 3), "too small")


def test_a_dimmed_image_of_low_contrast_is_too_small_although_it_is_far_from_the_centre():
    x = 0.5 + noise(20, 3, 8, 8) / 20
    x[4] /= 255
    assert reasons_in([x]) == {4: "too small"}


@pytest.mark.parametrize("marker", [-9999, 15])
def test_an_image_filled_with_a_marker_is_too_large_although_it_is_flat(marker):
    x = noise(20, 3, 8, 8)
    x[4] = marker
    assert reasons_in([x]) == {4: "too large"}


@pytest.mark.parametrize(
    "table",
    [
        noise(5000, 2),
        noise(5000, 6),
        noise(5000, 12),
        noise(5000, 12) * torch.tensor([1000.0] + [1] * 11),
        (noise(5000, 40) > 1.5).float(),
        noise(5000, 6).round(),
    ],
    ids=["2", "6", "12", "one large column", "flags", "scores"],
)
def test_no_row_of_a_clean_table_is_too_small(table):
    assert "too small" not in reasons_in(table.split(1000)).values()


def test_a_row_that_is_flatter_than_chance_allows_is_too_small():
    x = noise(500, 12)
    x[7] /= 1000
    x[9] = 0
    assert reasons_in([x]) == {7: "too small", 9: "too small"}


def test_a_fault_in_a_column_of_small_units_is_sized_by_that_column():
    x = noise(200, 4) * torch.tensor([1e5, 1e5, 1e5, 1])
    x[3, 3] = -9999
    (suspect,) = suspects_in([x])
    assert [suspect[key] for key in ("index", "channel", "value")] == [3, 3, -9999]
    assert suspect["size"] == pytest.approx(9999 / x[:, 3].abs().quantile(0.75).item(), rel=0.1)


def raw_table(rows=4000):
    """Columns in their own units: a skewed price, a budget with gaps, a year, flags and scores."""
    z = noise(rows, 14).double()
    x = torch.cat([z[:, :4], (z[:, 4:9] > 1).double(), (3 + z[:, 9:]).round()], 1)
    x[:, 0], x[:, 1] = (9 + 1.5 * z[:, 0]).exp(), (16 + 2 * z[:, 1]).exp()
    x[:, 2], x[:, 3] = 1_700_000_037 + z[:, 2], 6 + z[:, 3]
    return x


@pytest.mark.parametrize("gap", [0.0, torch.nan])
@pytest.mark.parametrize("share", [0, 0.1, 0.45, 0.9])
def test_a_raw_table_has_no_suspect_but_a_typo_in_a_small_column(gap, share):
    x = raw_table()
    x[torch.rand(len(x)) < share, 1] = gap
    x[77, 3] = 650
    found = inspect(nn.Identity(), x.split(500), layers="*")
    assert [(s["index"], s["channel"], s["value"]) for s in found.to_dict()["suspects"]] == [
        (77, 3, 650)
    ]
    assert ("gaps" in kinds(found)) == (share > 0 and gap != 0)
    assert "markers" not in kinds(found)


def test_a_column_with_many_gaps_is_reported_once_and_hides_no_other_fault():
    x = noise(1000, 4)
    x[::2, 1] = x[::100, 3] = torch.nan
    x[3, 2], x[5, 1], x[7] = torch.nan, torch.inf, torch.nan
    found = inspect(nn.Linear(4, 2), [x])
    record = found.to_dict()
    assert record["screening"]["gaps"] == [
        {"channel": 1, "share": 0.5, "marker": None},
        {"channel": 3, "share": 0.01, "marker": None},
    ]
    assert [(s["index"], s["channel"]) for s in record["suspects"]] == [(3, 2), (5, 1), (7, 0)]
    assert "channel 1 (50% of the rows)" in str(found)


@pytest.mark.parametrize("factor", [100, 1e6])
def test_a_third_of_a_tables_rows_may_be_suspects_and_get_no_guard(factor):
    x = noise(900, 6)
    x[::3] *= factor
    found = inspect(nn.Linear(6, 2), [x])
    assert [each["index"] for each in found.to_dict()["suspects"]] == list(range(0, 900, 3))
    assert "too many to leave to a guard" in str(found)


def test_a_column_of_two_distant_clusters_is_sound():
    x = noise(900, 4)
    x[::3, 1] += 1e6
    assert "no_suspects" in kinds(inspect(nn.LayerNorm(4), [x]))


@pytest.mark.parametrize("marker", [-9999, 999])
@pytest.mark.parametrize("rows", [300, 900])
def test_a_marker_that_fills_much_of_a_column_is_reported_once(marker, rows):
    x = raw_table(1000)
    x[:rows, 3] = marker
    found = inspect(nn.Identity(), [x], layers="*")
    gap = {"channel": 3, "share": rows / 1000, "marker": marker}
    assert found.to_dict()["screening"]["gaps"] == [gap]
    assert "999 in channel 3" in str(found)


@pytest.mark.parametrize("time", [10, 12, 50])
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.Conv1d])
def test_one_loud_feature_of_a_sequence_is_named_in_either_layout(layer, time):
    x = noise(200, time, 12) * torch.logspace(0, 4, 12)
    x[::40, :, 1] *= 200
    model = nn.Conv1d(12, 4, 1) if layer is nn.Conv1d else layer(12, 4)
    found = inspect(model, (x.mT if layer is nn.Conv1d else x).split(50), layers="*").to_dict()
    assert [(s["index"], s["channel"]) for s in found["suspects"]] == [
        (index, 1) for index in range(0, 200, 40)
    ]
    assert abs(found["suspects"][0]["value"]) == x[0, :, 1].abs().max()


def test_a_detectors_images_may_differ_in_size_and_colour():
    images = [x[: 1 + i % 2 * 2, : 6 + i % 3] for i, x in enumerate(spoiled_images())]
    batches = [(images[i : i + 4], [{}] * 4) for i in range(0, 40, 4)]
    assert reasons_in(batches, forward=lambda model, batch: model(torch.ones(4, 1))) == SPOILED


def test_sequences_may_differ_in_length():
    batches = [x.view(8, 12, 16)[:, : 12 - i // 2] for i, x in enumerate(spoiled_images().split(8))]
    found = inspect(nn.LayerNorm(16), batches)
    assert {each["index"]: each["reason"] for each in found.to_dict()["suspects"]} == SPOILED
    assert "add_guard(model, batches, channel_dim=-1)" in kinds(found)["suspects"]["code"]


def test_inputs_are_judged_before_the_model_overwrites_them():
    assert reasons_in(spoiled_images().split(8), forward=lambda m, x: m(x.zero_())) == SPOILED


def test_integers_are_neither_suspect_nor_cleared():
    tokens = torch.ones(20, 30, dtype=torch.long)
    tokens[3] = 999
    found = inspect(nn.Sequential(nn.Embedding(1000, 4), nn.LayerNorm(4)), [tokens])
    assert found.to_dict()["suspects"] == []
    assert "no_suspects" not in kinds(found)


@pytest.mark.parametrize(
    "odd",
    [
        torch.zeros(0, 3),
        torch.zeros(20, 0),
        torch.zeros(20),
        torch.ones(20, 3, dtype=torch.complex64),
        torch.eye(20).to_sparse(),
        torch.ones(20, 3, requires_grad=True),
        torch.cat([noise(20, 3).double() / 1e30, torch.full((1, 3), 1e300, dtype=torch.float64)]),
    ],
)
def test_odd_inputs_still_get_an_inspection(odd):
    found = inspect(
        nn.Identity(), [odd], layers="*", forward=lambda m, x: m(torch.ones(len(x) + 1))
    )
    json.dumps(found.to_dict(), allow_nan=False)


def test_too_few_inputs_for_a_typical_size_can_still_be_not_finite():
    assert suspects_in([torch.tensor([[1.0, 2], [torch.inf, 3]])]) == [
        {"index": 1, "id": None, "reason": "not finite", "size": None, "channel": 0, "value": None}
    ]


def test_data_past_what_is_held_are_judged_by_all_that_came_before(monkeypatch):
    monkeypatch.setattr(suspects, "MOST_HELD", 50)
    x = noise(400, 3, 4, 4)
    x[[3, *range(300, 350)]] *= 100
    found = suspects_in(x.split(64), ids=range(1000, 1400))
    assert [(s["index"], s["id"]) for s in found] == [
        (i, str(1000 + i)) for i in (3, *range(300, 350))
    ]


def test_very_wide_rows_are_taken_as_one_channel(monkeypatch):
    monkeypatch.setattr(suspects, "MOST_NUMBERS", 100)
    assert reasons_in(spoiled_images().flatten(1).split(8)) == SPOILED


@pytest.fixture(scope="module")
def found():
    x = noise(300, 3, 4, 4)
    x[::5] *= 100
    x[1] /= 255
    x[2, 0, 0, 0] = torch.nan
    ids = ["=1+1", '<b>"a,\nb"', "café\x1b[2J.png", *(f"photo-{i}." for i in range(3, 300))]
    return inspect(nn.BatchNorm2d(3), x.split(50), ids=ids)


def test_the_csv_has_every_suspect_and_runs_no_formula(found, tmp_path):
    found.save(tmp_path / "suspects.csv")
    with open(tmp_path / "suspects.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    expected = [
        {key: "" if x is None else str(x) for key, x in each.items()}
        for each in found.to_dict()["suspects"]
    ]
    expected[0]["id"] = "'=1+1"
    assert rows == expected
    assert len(rows) == 62


def test_the_page_has_every_suspect_and_pictures_for_each_reason(found):
    record = found.to_dict()
    page = render_inspection(record)
    assert all(each["id"] in html.unescape(page) for each in record["suspects"])
    assert '<b>"a' not in page
    worst = max(record["suspects"], key=lambda each: each["size"])
    assert all(record["thumbnails"][str(index)] in page for index in (1, 2, worst["index"]))


def test_the_summary_has_each_reason_and_says_how_to_get_the_rest(found):
    assert "more suspects; save a .csv file" in str(found)
    assert "café?[2J.png" in str(found)
    assert "café" in kinds(found)["nonfinite"]["text"]
