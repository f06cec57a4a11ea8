from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as rle
from torchvision.ops import masks_to_boxes

from tests.datasets.files import edit_json, exif_with, noise, write_coco
from trimnorm.datasets import DataConfig, DataInfo, data_task, find_source, load_data
from trimnorm.datasets.coco_objects import _unpack
from trimnorm.errors import UserError

HERE = DataConfig(path=".", workers=0)
TRAIN = "annotations/instances_train2017.json"
VAL = "annotations/instances_val2017.json"


@pytest.fixture
def root(tmp_path):
    write_coco(tmp_path)
    return tmp_path


def val_boxes(root, config=HERE):
    (batch,) = load_data(config, root).val_batches(8)
    return [target["boxes"].tolist() for target in batch.targets]


def test_an_unannotated_image_is_validated_on_but_not_trained_on(root):
    assert data_task(HERE, root) == "detection"
    data = load_data(HERE, root)
    assert data.info == DataInfo("detection", 3, None, train_size=4, val_size=5)
    (batch,) = data.val_batches(8)
    assert batch.size == 5
    assert [target["labels"].tolist() for target in batch.targets] == [[1], [2], [1], [2], []]
    assert batch.targets[4]["masks"].shape == (0, 48, 64)


def test_boxes_and_masks_follow_the_image_when_it_flips(root):
    data = load_data(HERE, root)
    on_the_right = set()
    for epoch in range(3):
        (batch,) = data.train_batches(4, seed=0, epoch=epoch)
        for image, target in zip(batch.inputs, batch.targets, strict=True):
            assert torch.equal(target["masks"].float(), image[:1])
            outline = masks_to_boxes(target["masks"]) + torch.tensor([0, 0, 1, 1])
            assert torch.equal(target["boxes"], outline)
            on_the_right.add(bool(outline[0, 0] > 30))
    assert on_the_right == {False, True}


def test_the_layout_of_labelling_tools_reads_the_same(root):
    expected = val_boxes(root)
    for old, new in [("train2017", "train"), ("val2017", "valid")]:
        (root / f"annotations/instances_{old}.json").rename(root / old / "_annotations.coco.json")
        (root / old).rename(root / new)
    assert val_boxes(root) == expected


def test_loose_exports_read_the_same(root):
    def loosen(content):
        for entry in content["annotations"][:-1]:
            del entry["area"], entry["iscrowd"], entry["id"]
            entry["image_id"] = str(entry["image_id"])
            entry["segmentation"].insert(0, [1, 1, 2, 2])
        content["annotations"].append(content["annotations"][0] | {"bbox": [70, 5, 9, 9]})
        content["annotations"].append(content["annotations"][0] | {"bbox": [5, 5, 0, 9]})

    expected = val_boxes(root)
    file = root / "annotations/instances_val2017.json"
    edit_json(file, loosen)
    file.write_text(file.read_text(), encoding="utf-8-sig")
    assert val_boxes(root) == expected


def test_two_training_files_need_a_choice(root):
    (root / "annotations/instances_train2014.json").touch()
    with pytest.raises(UserError, match=r"set data\.path to the file"):
        find_source(HERE, root)
    assert len(val_boxes(root, DataConfig(path=TRAIN, workers=0))) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file.pop("categories"), "categories is missing"),
        (
            lambda file: file["annotations"][1].update(bbox=[1, 2]),
            r"annotations\[1\]: bbox\[2\] is missing",
        ),
        (lambda file: file["annotations"][1].update(image_id=3), "no image has the id 3"),
        (lambda file: file["annotations"][1].update(category_id=3), "no category has the id 3"),
        (lambda file: file["images"][1].update(file_name="gone.png"), r'"gone\.png", which is not'),
        (
            lambda file: file["images"][2].update(width=float("inf")),
            r"images\[2\].width should .*inf",
        ),
        (lambda file: file["categories"][0].update(name="other"), "number the categories alike"),
        (lambda file: [item.pop("segmentation") for item in file["annotations"]], "needs masks"),
    ],
)
def test_a_faulty_file_is_refused_with_the_cause(root, change, message):
    edit_json(root / TRAIN, change)
    with pytest.raises(UserError, match=message):
        load_data(HERE, root)


def test_an_image_resized_after_annotation_is_named(root):
    Image.new("RGB", (32, 24)).save(root / "val2017/2.png")
    with pytest.raises(UserError, match=r"2\.png is 32 × 24, but was annotated at 64 × 48"):
        val_boxes(root)


def masks_lie_on_the_objects(root, **keys):
    (batch,) = load_data(replace(HERE, **keys), root).val_batches(8)
    annotated = zip(batch.inputs[:4], batch.targets[:4], strict=True)
    return all(torch.equal(target["masks"].float(), image[:1]) for image, target in annotated)


def tag(file, orientation, stored_as=None):
    picture = Image.open(file).copy()
    picture = picture if stored_as is None else picture.transpose(stored_as)
    picture.save(file, exif=exif_with(orientation))


@pytest.mark.parametrize("orientation", [2, 3, 4])
def test_a_turn_that_keeps_the_size_needs_the_orientation_named(root, orientation):
    tag(root / "val2017/0.png", orientation)
    with pytest.raises(UserError, match=r"0\.png has a tag.*data\.orientation"):
        masks_lie_on_the_objects(root)
    assert masks_lie_on_the_objects(root, orientation="stored")
    assert not masks_lie_on_the_objects(root, orientation="upright")


@pytest.mark.parametrize("form", ["JPEG", "PNG"])
def test_a_photo_that_may_be_either_way_round_is_refused_before_training(root, form):
    Image.new("RGB", (64, 48)).save(root / "train2017/1.png", form, exif=exif_with(3))
    with pytest.raises(UserError, match=r"1\.png has a tag"):
        load_data(HERE, root)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_sideways_photo_is_read_the_way_round_that_has_its_annotated_size(root, orientation):
    tag(root / "val2017/0.png", 6, Image.Transpose.ROTATE_90)
    tag(root / "val2017/1.png", orientation)
    assert masks_lie_on_the_objects(root)


def test_a_file_name_may_have_its_accent_in_the_other_form(root):
    (root / "val2017/0.png").rename(root / "val2017/e\u0301.png")
    edit_json(root / VAL, lambda file: file["images"][0].update(file_name="\u00e9.png"))
    assert masks_lie_on_the_objects(root)


def set_mask(root, segmentation, **more):
    """Of an object whose box is [4, 6, 20, 12], in an image of 64 × 48."""
    edit_json(root / VAL, lambda f: f["annotations"][0].update(segmentation=segmentation, **more))


POINTS = [[4, 6], [24, 6], [4, 18]]


@pytest.mark.parametrize("outline", [POINTS, [POINTS], [4, 6, 24, 6, 4, 18]])
def test_a_polygon_may_be_a_list_of_points_or_lack_its_outer_list(root, outline):
    set_mask(root, outline)
    (batch,) = load_data(HERE, root).val_batches(8)
    expected = rle.decode(rle.frPyObjects([[4, 6, 24, 6, 4, 18]], 48, 64))[..., 0]
    assert np.array_equal(batch.targets[0]["masks"][0], expected)


def runs(counts, size=(48, 64)):
    return {"size": size, "counts": counts}


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        (runs([205, 10]), "add up to 215"),
        (runs([205, 10, 5000]), "add up to 5215"),
        (runs([3000, -8, 80]), "must be lengths"),
        (runs("]6:"), "add up to 215"),
        (runs("b']6:'"), "not in COCO's compressed form"),
        (runs([3072], (64, 48)), r"size \[64, 48\]"),
        ([[4 / 64, 6 / 48, 24 / 64, 6 / 48, 4 / 64, 18 / 48]], "in pixels"),
        ([[40, 30, 50, 30, 50, 40]], "spans x 40 to 50"),
        ([[4, 6, 24, 6, 4, 1e9]], "far outside"),
        ([[4, 6, 24, 6, 4, None]], "valid number, got None"),
        ([[4, 6, 24, 6, 4, 18, 5]], "7 numbers"),
        ([runs([3072])], "valid list"),
    ],
)
def test_a_mask_that_cannot_be_right_is_named(root, segmentation, message):
    set_mask(root, segmentation, id=77)
    with pytest.raises(UserError, match=rf"val2017\.json.*id 77 at annotations\[0\]: .*{message}"):
        load_data(HERE, root)


def test_boxes_in_other_units_or_as_corners_are_refused(root):
    def to_corners(content):
        for item in content["annotations"]:
            x, y, w, h = item["bbox"]
            item["bbox"] = [x, y, x + w, y + h]

    edit_json(root / VAL, to_corners)
    with pytest.raises(UserError, match="right, bottom"):
        load_data(HERE, root)
    set_mask(root, [], bbox=[0.1, 0.1, 0.3, 0.25])
    with pytest.raises(UserError, match=r"annotations\[0\].*scaled to 0 to 1"):
        load_data(HERE, root)


@pytest.mark.parametrize("threshold", [0, 1, 128, 255, 256])
def test_compressed_counts_unpack_to_the_runs_that_pycocotools_packed(threshold):
    mask = np.asfortranarray(noise(300, 200) < threshold, np.uint8)
    lengths = _unpack(rle.encode(mask)["counts"].decode())
    assert np.array_equal((np.arange(len(lengths)) % 2).repeat(lengths), mask.ravel("F"))
