import gzip
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.datasets.files import joined, write_idx, write_idx_folder
from trimnorm.datasets import DataConfig, DataInfo, load_data
from trimnorm.datasets.idx import IdxFolder
from trimnorm.datasets.loading import EMBEDDED_FOLDER
from trimnorm.errors import UserError

FULL_SET = Path("/usr/share/datasets/fashion-mnist")


def test_the_embedded_slice_is_balanced_and_standardised(tmp_path):
    data = load_data(DataConfig("fashion-mnist-small", augment=False), tmp_path)
    assert data.info == DataInfo("classification", 10, (1, 28, 28), 5000, 1000)
    images, labels = joined(data.train_batches(1000, seed=0, epoch=0))
    assert labels.bincount().tolist() == [500] * 10
    assert joined(data.val_batches(300))[1].bincount().tolist() == [100] * 10
    assert (images.mean().item(), images.std().item()) == pytest.approx((0, 1), abs=1e-3)
    assert "Zalando SE" in (EMBEDDED_FOLDER / "LICENSE").read_text()


@pytest.mark.skipif(not FULL_SET.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_script_cuts_the_embedded_slice(tmp_path):
    script = Path(__file__).parents[2] / "scripts" / "cut_fashion_mnist.py"
    subprocess.run([sys.executable, script, "--out", tmp_path], check=True)
    for split in ["train", "t10k"]:
        cut, shipped = (
            IdxFolder(tmp_path, DataConfig()).read(split),
            IdxFolder(EMBEDDED_FOLDER).read(split),
        )
        assert all(map(np.array_equal, cut, shipped))


def test_grey_batches_do_not_turn_a_network_channels_last(tmp_path):
    data = load_data(DataConfig("fashion-mnist-small", train_limit=20), tmp_path)
    for batches in [data.train_batches(4, seed=0, epoch=0), data.val_batches(4)]:
        assert torch.nn.Conv2d(1, 2, 3)(next(batches).inputs).is_contiguous()


def test_limits_keep_the_classes_balanced(tmp_path):
    config = DataConfig("fashion-mnist-small", train_limit=30, val_limit=15, image_size=14)
    data = load_data(config, tmp_path)
    images, labels = joined(data.train_batches(30, seed=0, epoch=0))
    assert images.shape == (30, 1, 14, 14)
    assert labels.bincount().tolist() == [3] * 10
    assert joined(data.val_batches(8))[1].bincount().tolist() == [2] * 5 + [1] * 5


@pytest.mark.parametrize(
    "pattern",
    ["{}-{}-idx{}-ubyte", "{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "emnist-{}-{}-idx{}-ubyte"],
)
def test_each_published_spelling_reads_the_same_pixels(tmp_path, pattern):
    pixels = write_idx_folder(tmp_path, pattern).astype(float)
    data = load_data(DataConfig(path=".", validate_on_train=True), tmp_path)
    images, labels = joined(data.val_batches(5))
    expected = torch.tensor((pixels - pixels.mean()) / pixels.std())
    torch.testing.assert_close(images[:, 0], expected.float())
    assert labels.tolist() == [0, 1, 2] * 8


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "train-labels.* is damaged"),
        (lambda path: path.write_text("<html>Not found"), "train-labels.* is not an IDX file"),
        (lambda path: write_idx(path, np.zeros(5)), "24 images, but train-labels.* has 5"),
        (lambda path: path.write_bytes(gzip.compress(b"x")[:-4]), "cannot read .*train-labels"),
        (lambda path: path.with_name(f"emnist-{path.name}").touch(), "keep one set"),
        (Path.unlink, "no train-labels-idx1-ubyte"),
    ],
)
def test_a_bad_file_is_named(tmp_path, damage, message):
    write_idx_folder(tmp_path)
    damage(tmp_path / "train-labels-idx1-ubyte")
    with pytest.raises(UserError, match=message):
        load_data(DataConfig(path="."), tmp_path)


def test_a_file_is_unpacked_by_its_content_not_its_name(tmp_path):
    pixels = write_idx_folder(tmp_path)
    images, labels = tmp_path / "train-images-idx3-ubyte", tmp_path / "train-labels-idx1-ubyte"
    images.write_bytes(gzip.compress(images.read_bytes()))
    labels.rename(f"{labels}.gz")
    assert np.array_equal(IdxFolder(tmp_path, DataConfig()).read("train").pixels[:, 0], pixels)
