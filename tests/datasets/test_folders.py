import shutil

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.datasets.files import joined, write_image_folders
from trimnorm.datasets import DataConfig, find_source, load_data, read_image
from trimnorm.datasets.resident import ResidentSplit
from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.errors import UserError

HERE = DataConfig(path=".")


@pytest.mark.parametrize(
    ("side", "split", "input_side"), [(32, ResidentSplit, 32), (80, StreamedSplit, 224)]
)
def test_small_images_stay_in_memory_and_large_ones_stream(tmp_path, side, split, input_side):
    write_image_folders(tmp_path, side, val="Test")
    data = load_data(HERE, tmp_path)
    images, labels = joined(data.val_batches(4))
    assert isinstance(data.train, split)
    assert images.shape[1:] == data.info.shape == (3, input_side, input_side)
    assert images.is_contiguous()
    assert labels.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    torch.testing.assert_close(
        images[4], data.preprocessing(read_image(tmp_path / "Test/bee/1.png"))
    )


def test_small_images_are_shifted_and_flipped_and_keep_their_labels(tmp_path):
    write_image_folders(tmp_path, 16)
    data = load_data(DataConfig(path=".", validate_on_train=True), tmp_path)
    originals, labels = joined(data.val_batches(24))
    black = -torch.tensor(data.preprocessing.mean) / torch.tensor(data.preprocessing.std)
    padded = F.pad(originals - black.view(3, 1, 1), [2] * 4) + black.view(3, 1, 1)
    seen = set()
    for image, label in zip(*joined(data.train_batches(24, seed=0, epoch=0)), strict=True):
        (move,) = [
            (top, left, flip)
            for top in range(5)
            for left in range(5)
            for flip in [(), (2,)]
            for source in padded[labels == label, :, top : top + 16, left : left + 16]
            if torch.allclose(source.flip(flip), image, atol=1e-5)
        ]
        seen.add(move)
    assert [len(set(choices)) for choices in zip(*seen, strict=True)] == [5, 5, 2]


def test_stray_files_and_folders_change_nothing(tmp_path):
    write_image_folders(tmp_path, 16)
    expected = joined(load_data(HERE, tmp_path).train_batches(8, seed=0, epoch=0))
    for folder in ["train/.ipynb_checkpoints", "train/a notes folder"]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "notes.txt").touch()
    shutil.copy(tmp_path / "train/ant/0.png", tmp_path / "train/cover.png")
    (tmp_path / "train/ant/0.png").rename(tmp_path / "train/ant/0.PNG")
    (tmp_path / "train/bee/._0.png").touch()
    found = joined(load_data(HERE, tmp_path).train_batches(8, seed=0, epoch=0))
    assert all(map(torch.equal, found, expected))


def test_a_class_missing_from_validation_does_not_shift_the_labels(tmp_path):
    write_image_folders(tmp_path, 16)
    shutil.rmtree(tmp_path / "val/ant")
    assert joined(load_data(HERE, tmp_path).val_batches(8))[1].tolist() == [1, 1, 1, 2, 2, 2]


def test_a_broken_image_is_named_from_a_worker_without_a_traceback(tmp_path):
    write_image_folders(tmp_path, 72)
    (tmp_path / "val/cat/1.png").write_text("not a picture")
    data = load_data(DataConfig(path=".", image_size=16, workers=1), tmp_path)
    with pytest.raises(UserError, match=r"^cannot read the image \S+cat/1\.png"):
        list(data.val_batches(4))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("val", "other", "neither val/ nor test/"),
        ("val/bee", "val/Bees", 'class "Bees".*did you mean "bee"'),
        ("train", "training", "holds no data set"),
    ],
)
def test_a_wrong_layout_is_refused_before_loading(tmp_path, old, new, message):
    write_image_folders(tmp_path, 8)
    (tmp_path / old).rename(tmp_path / new)
    with pytest.raises(UserError, match=message):
        find_source(HERE, tmp_path)


def test_validation_images_without_class_folders_are_refused(tmp_path):
    write_image_folders(tmp_path, 8, val="sorted")
    (tmp_path / "sorted/ant").rename(tmp_path / "val")
    with pytest.raises(UserError, match="val has no class folders"):
        find_source(HERE, tmp_path)


def test_grey_image_files_are_not_flipped(tmp_path):
    write_image_folders(tmp_path, 28)
    for file in tmp_path.rglob("*.png"):
        read_image(file).convert("L").save(file)
    assert not load_data(HERE, tmp_path).train.flip


def test_stray_thumbnails_do_not_shrink_a_set_of_photos(tmp_path):
    write_image_folders(tmp_path, 16)
    for number, file in enumerate(sorted(tmp_path.glob("train/*/*.png"))[2:]):
        Image.new("RGB", (100 + number, 80)).save(file)
    assert load_data(HERE, tmp_path).info.shape == (3, 224, 224)


def test_pictures_of_an_unread_kind_are_named_and_no_class_vanishes(tmp_path):
    write_image_folders(tmp_path, 8)
    (tmp_path / "train/ant/IMG_1.HEIC").touch()
    with pytest.warns(UserWarning, match=r"ant/IMG_1\.HEIC"):
        load_data(HERE, tmp_path)
    (tmp_path / "train/dog").mkdir()
    (tmp_path / "train/dog/IMG_2.HEIC").touch()
    with pytest.raises(UserError, match=r"dog has 1 file.*IMG_2\.HEIC.*remove that class"):
        find_source(HERE, tmp_path)


def test_a_stray_folder_of_other_files_is_no_class(tmp_path):
    write_image_folders(tmp_path, 8)
    (tmp_path / "train/cache").mkdir()
    (tmp_path / "train/cache/features.npy").touch()
    assert load_data(HERE, tmp_path).info.classes == 3


def test_an_accent_in_either_form_is_the_same_class_and_the_same_path(tmp_path):
    root = tmp_path / "e\u0301te\u0301"
    write_image_folders(root, 8)
    (root / "train/cat").rename(root / "train/caf\u00e9")
    (root / "val/cat").rename(root / "val/cafe\u0301")
    data = load_data(DataConfig(path="\u00e9t\u00e9"), tmp_path)
    assert joined(data.val_batches(9))[1].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
