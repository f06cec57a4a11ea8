from dataclasses import replace

import pytest
import torch

from tests.datasets.files import joined, write_coco
from trimnorm.datasets import DataConfig, load_data
from trimnorm.errors import UserError

KINDS = ["scaled", "unscaled", "sentinel", "nan"]
TABLE = """
import torch
from torch.utils.data import Subset, TensorDataset

class Metres(TensorDataset):
    def unscale(self, row):
        return 1000 * row + 5

def numbers():
    return [TensorDataset(torch.arange(40.0), torch.randn(40, 2))] * 2

def gaps():
    rows = torch.tensor([[1, torch.nan], [3, 5], [2, 7]])
    return [TensorDataset(rows, torch.arange(3))] * 2

def make(unscales=False):
    rows = torch.randn(40, 3) * torch.tensor([1, 10, 100])
    whole = (Metres if unscales else TensorDataset)(rows, torch.arange(40))
    return [Subset(Subset(whole, range(40)), range(40)) if unscales else whole] * 2
"""


@pytest.fixture
def table(tmp_path):
    """Forty rows whose targets number them; a quarter is corrupted."""
    (tmp_path / "table.py").write_text(TABLE)
    config = DataConfig("table:make", corrupt_fraction=0.25)
    return lambda **keys: load_data(replace(config, **keys), tmp_path)


def rows_of(data, epoch=0):
    """In the order of their numbers, with those."""
    rows, numbers = joined(data.train_batches(10, seed=1, epoch=epoch))
    return rows[numbers.argsort()], numbers.sort().values


@pytest.mark.parametrize(("kind", "mark"), [("sentinel", -9999), ("nan", 7777)])
def test_one_value_of_a_sample_is_hit_and_the_same_in_every_epoch(table, kind, mark):
    clean, data = rows_of(table(corrupt_fraction=0))[0], table(corrupt_kind=kind)
    first, second = (rows_of(data, epoch)[0].nan_to_num(7777) for epoch in (0, 1))
    hit = first != clean
    assert sorted(hit.sum(1).tolist()) == [0] * 30 + [1] * 10
    assert hit.any(0).all()
    assert (first[hit] == mark).all()
    assert torch.equal(first, second)


@pytest.mark.parametrize(("unscales", "scale", "shift"), [(False, 255, 0), (True, 1000, 5)])
def test_own_data_is_unscaled_by_its_method_or_else_as_pixels(table, unscales, scale, shift):
    clean = rows_of(table(corrupt_fraction=0))[0]
    rows = rows_of(table(corrupt_kind="unscaled", args={"unscales": unscales}))[0]
    hit = (rows != clean).any(1)
    assert hit.sum() == 10
    assert torch.equal(rows[hit], scale * clean[hit] + shift)


def test_an_unscaled_image_has_the_bytes_of_its_file(tmp_path):
    keys = {"augment": False, "train_limit": 10, "corrupt_fraction": 1, "corrupt_kind": "unscaled"}
    data = load_data(DataConfig("fashion-mnist-small", **keys), tmp_path)
    images, labels, _ = next(data.train_batches(10, seed=0, epoch=0))
    stored = data.train.padded[data.train.labels.argsort()].float()
    torch.testing.assert_close(images[labels.argsort()], stored, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_detector_s_images_are_corrupted_too(tmp_path, kind):
    pytest.importorskip("pycocotools")
    write_coco(tmp_path, count=3)  # one has no object, and is left out
    config = DataConfig(path=".", corrupt_fraction=0.5, corrupt_kind=kind, workers=0)
    images = next(load_data(config, tmp_path).train_batches(2, seed=0, epoch=0)).inputs
    assert sorted(bool(image.abs().max() <= 1) for image in images) == [False, True]


def test_without_the_corrupted_samples_an_epoch_has_all_the_others(table):
    clean, data = rows_of(table(corrupt_fraction=0))[0], table()
    sound = (rows_of(data)[0] == clean).all(1)
    rows, numbers = rows_of(data.without_corrupted())
    assert torch.equal(numbers, sound.nonzero()[:, 0])
    assert torch.equal(rows, clean[sound])
    assert data.without_corrupted().steps_per_epoch(10) == 3
    with pytest.raises(UserError, match="fewer than two sound samples"):
        table(corrupt_fraction=1).without_corrupted()


@pytest.mark.parametrize("kind", KINDS)
def test_each_column_is_clipped_to_its_own_sound_range(table, kind):
    clean, data = rows_of(table(corrupt_fraction=0))[0], table(corrupt_kind=kind)
    expected = rows_of(data)[0].clamp(clean.amin(0), clean.amax(0))
    torch.testing.assert_close(rows_of(data.clipped())[0], expected, rtol=0, atol=0, equal_nan=True)


def test_a_nan_in_the_data_does_not_spoil_its_known_range(table):
    low, high = table(name="table:gaps").clipped().clip_range
    assert (low.flatten().tolist(), high.flatten().tolist()) == ([1, 5], [3, 7])


def targets_of(data, epoch=0):
    numbers, targets = joined(data.train_batches(10, seed=1, epoch=epoch))
    return targets[numbers.argsort()].nan_to_num(7777), numbers.sort().values.long()


@pytest.mark.parametrize(("kind", "mark"), [("sentinel_target", -9999), ("nan_target", 7777)])
def test_a_fault_in_the_targets_hits_one_value_and_can_be_dropped(table, kind, mark):
    clean = targets_of(table(name="table:numbers", corrupt_fraction=0))[0]
    data = table(name="table:numbers", corrupt_kind=kind)
    targets, numbers = targets_of(data)
    hit = targets != clean
    assert torch.equal(numbers, torch.arange(40))
    assert sorted(hit.sum(1).tolist()) == [0] * 30 + [1] * 10
    assert (targets[hit] == mark).all()
    assert torch.equal(targets_of(data.clipped(), epoch=1)[0], targets)
    assert torch.equal(targets_of(data.without_corrupted())[0], clean[~hit.any(1)])
    assert torch.equal(joined(data.val_batches(40))[1], clean)


def test_a_wrong_label_is_any_other_class_and_can_be_dropped(tmp_path):
    config = DataConfig("fashion-mnist-small", train_limit=400)
    clean = load_data(config, tmp_path)
    data = load_data(replace(config, corrupt_fraction=0.5, corrupt_kind="wrong_label"), tmp_path)
    right, wrong, kept = (
        joined(each.train_batches(200, seed=0, epoch=0))
        for each in (clean, data, data.without_corrupted())
    )
    hit = right[1] != wrong[1]
    assert hit.sum() == 200
    assert set(((wrong[1] - right[1]) % 10)[hit].tolist()) == set(range(1, 10))
    assert torch.equal(right[0], wrong[0])
    assert torch.equal(kept[1], right[1][~hit])


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("fashion-mnist-small", "nan_target", 'for classes use "wrong_label"'),
        ("table:make", "sentinel_target", "targets that are float"),
        ("table:numbers", "wrong_label", "integer labels"),
    ],
)
def test_a_fault_that_the_targets_cannot_have_is_refused(table, name, kind, message):
    with pytest.raises(UserError, match=message):
        table(name=name, corrupt_kind=kind)
