import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import masks_to_boxes

from tests.datasets.files import edit_json, write_coco
from trimnorm.datasets import DataConfig, DataInfo, data_task, find_source, load_data
from trimnorm.errors import UserError

HERE = DataConfig(path=".", workers=0)
TRAIN = "annotations/instances_train2017.json"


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
        for image, target in zip(*batch, strict=True):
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
        (lambda file: file.pop("categories"), "'categories' is missing"),
        (lambda file: file["annotations"][1].update(bbox=[1, 2]), r"annotations\[1\]: the bbox"),
        (lambda file: file["annotations"][1].update(image_id=3), "no image has the id 3"),
        (lambda file: file["annotations"][1].update(category_id=3), "no category has the id 3"),
        (lambda file: file["images"][1].update(file_name="gone.png"), r'"gone\.png", which is not'),
        (lambda file: file["images"][2].update(width=float("inf")), r"images\[2\]: .*infinity"),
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


def test_annotations_that_ignore_an_exif_turn_are_refused_with_that_cause(root):
    file, turned = root / "val2017/0.png", Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (64, 48)).save(file, exif=turned)
    with pytest.raises(UserError, match=r"0\.png is 48 × 64.*EXIF"):
        val_boxes(root)
