"""Tiny data sets on disk, in each format that the product reads."""

import gzip
import json
import struct

import numpy as np
import torch
from PIL import ExifTags, Image, ImageDraw


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def exif_with(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def write_idx(path, array):
    content = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
    content += array.astype(np.uint8).tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def write_idx_folder(folder, pattern="{}-{}-idx{}-ubyte"):
    """Returns the training images."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in [("t10k", 7), ("train", 24)]:
        images = noise(count, 28, 28, seed=count)
        write_idx(folder / pattern.format(split, "images", 3), images)
        write_idx(folder / pattern.format(split, "labels", 1), np.arange(count) % 3)
    return images


def write_image_folders(root, side, val="val"):
    """Three classes, with 8 training and 3 validation images each."""
    for split, count in [("train", 8), (val, 3)]:
        for label, name in enumerate(["ant", "bee", "cat"]):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = noise(side, side, 3, seed=[count, label, number])
                Image.fromarray(pixels).save(root / split / name / f"{number}.png")


def write_coco(root, count=5):
    """Each image but the last has one red rectangle; the first also has a crowd region."""
    (root / "annotations").mkdir(parents=True)
    for split in ["train2017", "val2017"]:
        (root / split).mkdir()
        images, annotations = [], []
        for number in range(count):
            picture = Image.new("RGB", (64, 48))
            x, y, w, h = 4 + 2 * number, 6, 20, 12 + 4 * number
            if number < count - 1:
                ImageDraw.Draw(picture).rectangle([x, y, x + w - 1, y + h - 1], fill="red")
                outline = [x, y, x + w, y, x + w, y + h, x, y + h]
                annotations.append(_annotation(number, [x, y, w, h], [outline], crowd=0))
            picture.save(root / split / f"{number}.png")
            images.append(
                {"id": 100 + number, "file_name": f"{number}.png", "width": 64, "height": 48}
            )
        right_edge = {"size": [48, 64], "counts": [48 * 56, 48 * 8]}
        annotations.append(_annotation(0, [56, 0, 8, 48], right_edge, crowd=1))
        content = {
            "images": images,
            "annotations": [item | {"id": number} for number, item in enumerate(annotations)],
            "categories": [{"id": 90, "name": "odd"}, {"id": 7, "name": "even"}],
        }
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))


def _annotation(number, box, segmentation, crowd):
    return {
        "image_id": 100 + number,
        "category_id": 90 if number % 2 else 7,
        "bbox": box,
        "area": box[2] * box[3],
        "segmentation": segmentation,
        "iscrowd": crowd,
    }


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def joined(batches):
    """All inputs and all targets, as two tensors."""
    inputs, targets, _ = zip(*batches, strict=True)
    return torch.cat(inputs), torch.cat(targets)
