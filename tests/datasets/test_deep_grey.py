import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from tests.datasets.files import joined, write_coco
from trimnorm.datasets import DataConfig, Preprocessing, load_data, read_image
from trimnorm.datasets.deep_grey import measure_levels
from trimnorm.datasets.examples import Feed, from_path
from trimnorm.errors import UserError

KINDS = [
    (".png", np.uint16, 255),
    (".png", np.uint16, 4095),
    (".tif", np.int32, 255),
    (".tif", np.int32, 4095),
    (".tif", np.float32, 1),
    (".tif", np.float32, 255),
]


def write_ramp(path, dtype, top, bottom=0, size=(16, 16)):
    path.parent.mkdir(parents=True, exist_ok=True)
    ramp = np.linspace(bottom, top, size[0] * size[1]).reshape(size)
    Image.fromarray(ramp.astype(dtype)).save(path)
    return path


def shades(path, levels=None):
    return np.asarray(read_image(path, levels))[..., 0].ravel()


@pytest.mark.parametrize(
    ("suffix", "dtype", "top", "bottom"),
    [*((*kind, 0) for kind in KINDS), (".tif", np.int32, 3071, -1024), (".tif", np.float32, 1, -1)],
)
def test_a_ramp_goes_from_black_to_white(tmp_path, suffix, dtype, top, bottom):
    file = write_ramp(tmp_path / f"ramp{suffix}", dtype, top, bottom)
    np.testing.assert_allclose(shades(file), np.arange(256), atol=1)


def test_a_set_that_uses_all_16_bits_keeps_the_high_byte(tmp_path):
    files = [write_ramp(tmp_path / f"{top}.png", np.uint16, top) for top in (300, 9000, 20000)]
    for file in files:
        expected = np.asarray(Image.open(file)).ravel() >> 8
        assert np.array_equal(shades(file, measure_levels(files)), expected)


@pytest.mark.parametrize("side", [16, 72], ids=["resident", "streamed"])
@pytest.mark.parametrize(("suffix", "dtype", "top"), [KINDS[1], KINDS[4]])
def test_a_dim_image_stays_dimmer_than_a_bright_one(tmp_path, side, suffix, dtype, top):
    for name, share in {"train/a": 1, "train/b": 0.5, "val/a": 0.25, "val/b": 0.125}.items():
        write_ramp(tmp_path / name / f"0{suffix}", dtype, top * share, size=(side, side))
    data = load_data(DataConfig(path=".", image_size=16, workers=0), tmp_path)
    images, prepare = joined(data.val_batches(2))[0], data.preprocessing
    means = images[:, 0].mean((1, 2)) * prepare.std[0] + prepare.mean[0]
    assert means.tolist() == pytest.approx([0.125, 0.0625], abs=0.005)

    # The inspector takes a trial's scale, and otherwise that of the images it is given.
    def inspected(preprocess):
        (batch,) = from_path(tmp_path / "val").batches(Feed(2, preprocess=preprocess))
        return batch.inputs[np.argsort(batch.ids)]

    torch.testing.assert_close(inspected(prepare), images, atol=0.05, rtol=0)
    plain = inspected(Preprocessing(8, 8, (0,), (1,), crop=False))
    assert plain.mean((1, 2, 3)).tolist() == pytest.approx([0.5, 0.25], abs=0.005)


def test_a_coco_set_has_one_scale_too(tmp_path):
    write_coco(tmp_path)
    for number, top in enumerate([4095, 1023]):
        write_ramp(tmp_path / f"val2017/{number}.png", np.uint16, top, size=(48, 64))
    (batch,) = load_data(DataConfig(path=".", workers=0), tmp_path).val_batches(8)
    assert [round(255 * image.max().item()) for image in batch.inputs[:2]] == [255, 63]


def test_values_that_are_not_finite_do_not_set_the_scale(tmp_path):
    values = np.array([[np.nan, -np.inf, 0.25, 1, np.inf]], np.float32)
    Image.fromarray(values).save(tmp_path / "holes.tif")
    assert shades(tmp_path / "holes.tif").tolist() == [0, 0, 64, 255, 255]


def test_a_file_that_blanks_the_others_is_refused(tmp_path):
    files = [write_ramp(tmp_path / f"{number}.tif", np.float32, 1) for number in range(3)]
    files.append(write_ramp(tmp_path / "gap.tif", np.float32, 1, bottom=-9999))
    with pytest.raises(UserError, match=r"under 8 shades.*gap\.tif has values from -9999"):
        measure_levels(files)


def write_deep_colour(path, value):
    """One pixel, by hand: Pillow writes no such PNG."""
    header, row = struct.pack(">IIBB3x", 1, 1, 16, 2), struct.pack(">x3H", value, value, value)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in b"IHDR" + header, b"IDAT" + zlib.compress(row), b"IEND":
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)
    return path


def test_deep_colour_that_would_read_as_black_is_refused(tmp_path):
    dim, bright = (write_deep_colour(tmp_path / f"{top}.png", top) for top in (4095, 65535))
    assert measure_levels([dim, bright]) is None
    assert shades(bright).tolist() == [255]
    with pytest.raises(UserError, match=r"4095\.png, use at most 12"):
        measure_levels([dim])
