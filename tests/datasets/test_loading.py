import pickle
import shutil

import pytest
import torch
from PIL import Image
from torchvision import datasets

from tests.datasets.files import joined, noise, write_idx_folder, write_image_folders
from trimnorm.datasets import DataConfig, DataInfo, find_source, fingerprint_data, load_data
from trimnorm.errors import UserError

SLICE = "fashion-mnist-small"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "needs a name or a path"),
        ({"name": "CIFAR-10"}, 'did you mean "cifar10"'),
        ({"name": "photos"}, 'write path = "photos"'),
        ({"path": "fotos"}, 'did you mean "photos"'),
        ({"path": "imagenet"}, "imagenet; put it there, or set data.path to where it is$"),
        ({"name": "cifar10", "path": "photos"}, "set data.download = true"),
        ({"name": SLICE, "path": "photos"}, "data.path does not apply"),
        ({"path": "photos", "download": True}, "data.download does not apply"),
        ({"name": "mine:make", "image_size": 32}, "data.image_size does not apply"),
        ({"name": SLICE, "orientation": "stored"}, "data.orientation does not apply"),
    ],
)
def test_a_wrong_table_is_refused_with_the_remedy(tmp_path, keys, message):
    (tmp_path / "photos").mkdir()
    (tmp_path / "imagenet.toml").touch()
    with pytest.raises(UserError, match=message):
        find_source(DataConfig(**keys), tmp_path)


def test_enlarging_a_resident_set_past_the_memory_limit_is_refused(tmp_path):
    with pytest.raises(UserError, match="over the limit"):
        load_data(DataConfig(SLICE, image_size=4000), tmp_path)


def test_loading_again_reuses_the_samples_until_the_files_change(tmp_path):
    write_image_folders(tmp_path, 8)
    first = load_data(DataConfig(path="."), tmp_path)
    assert load_data(DataConfig(path=".", corrupt_fraction=0.5), tmp_path).train is first.train
    Image.new("RGB", (9, 12)).save(tmp_path / "train/ant/new.png")
    assert load_data(DataConfig(path="."), tmp_path).info.train_size == 25


def test_mnist_is_downloaded_only_when_asked_and_not_by_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "download", lambda _: write_idx_folder(raw))
    raw = tmp_path / "sets/MNIST/raw"
    find_source(DataConfig("mnist", "sets", download=True), tmp_path)
    with pytest.raises(UserError, match="download = true"):
        load_data(DataConfig("mnist", "sets"), tmp_path)
    assert not raw.exists()
    fetched = load_data(DataConfig("mnist", "sets", download=True), tmp_path)
    monkeypatch.delattr(datasets.MNIST, "download")
    assert load_data(DataConfig("mnist", "sets"), tmp_path).info == fetched.info
    assert (fetched.info.classes, fetched.info.train_size) == (3, 24)


def test_fashion_mnist_comes_from_its_mirror_and_keeps_its_fingerprint(tmp_path, monkeypatch):
    write_idx_folder(tmp_path / "mirror", "{}-{}-idx{}-ubyte.gz")

    def fetch(url, root, filename, md5):
        assert "fashion" in url
        shutil.copy(tmp_path / "mirror" / filename, root)

    monkeypatch.setattr(datasets.utils, "download_url", fetch)
    asked = DataConfig("fashion-mnist", "sets", download=True)
    assert load_data(asked, tmp_path).info == DataInfo("classification", 3, (1, 28, 28), 24, 7)
    offline = DataConfig("fashion-mnist", "sets")
    assert fingerprint_data(offline, tmp_path) == fingerprint_data(asked, tmp_path)


@pytest.mark.parametrize("path", [".", "FashionMNIST", "FashionMNIST/raw"])
def test_packed_files_copied_by_hand_need_no_download(tmp_path, path):
    write_idx_folder(tmp_path / "FashionMNIST/raw", "{}-{}-idx{}-ubyte.gz")
    assert load_data(DataConfig("fashion-mnist", path), tmp_path).info.train_size == 24


def test_cifar100_by_name_has_the_fine_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    folder = tmp_path / "cifar-100-python"
    folder.mkdir()
    split = {"data": noise(2, 3072), "fine_labels": [42, 98], "coarse_labels": [8, 14]}
    meta = {"fine_label_names": list(map(str, range(100)))}
    for name, content in {"train": split, "test": split, "meta": meta}.items():
        (folder / name).write_bytes(pickle.dumps(content))
    data = load_data(DataConfig("cifar100", "."), tmp_path)
    assert data.info == DataInfo("classification", 100, (3, 32, 32), 2, 2)
    assert joined(data.val_batches(2))[1].tolist() == [42, 98]


def test_cifar_by_name_keeps_its_channels_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    pixels = noise(2, 3, 32, 32)
    for name in ["test_batch", *(f"data_batch_{number}" for number in range(1, 6))]:
        (folder / name).write_bytes(pickle.dumps({"data": pixels.reshape(2, -1), "labels": [3, 8]}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    images, labels = joined(load_data(DataConfig("cifar10", "."), tmp_path).val_batches(2))
    expected = torch.tensor(pixels).float()
    std, mean = torch.std_mean(expected, (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(images, (expected - mean) / std)
    assert labels.tolist() == [3, 8]
