import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from tests.datasets.files import exif_with, noise
from trimnorm.datasets import Preprocessing, list_images, read_image
from trimnorm.errors import UserError


@pytest.mark.parametrize(
    ("name", "mode", "colour", "expected"),
    [
        ("grey.png", "L", 90, (90, 90, 90)),
        ("deep.png", "I;16", 90 * 257, (90, 90, 90)),
        ("print.tiff", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("print.JPG", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("opaque.png", "RGBA", (1, 2, 3, 255), (1, 2, 3)),
        ("clear.png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("palette.gif", "RGB", (0, 0, 255), (0, 0, 255)),
    ],
)
def test_every_mode_reads_as_the_colour_that_a_viewer_shows(tmp_path, name, mode, colour, expected):
    Image.new(mode, (8, 8), colour).save(tmp_path / name)
    assert read_image(tmp_path / name).getpixel((3, 3)) == expected


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.tif", "photo.webp"])
def test_a_photo_is_turned_upright_once_as_pillow_would(tmp_path, name):
    for orientation in range(10):
        Image.fromarray(noise(4, 8, 3)).save(tmp_path / name, exif=exif_with(orientation))
        picture = read_image(tmp_path / name)
        assert picture.size == ((4, 8) if 5 <= orientation <= 8 else (8, 4))
        with Image.open(tmp_path / name) as stored:
            assert np.array_equal(picture, ImageOps.exif_transpose(stored))
        assert np.array_equal(picture, ImageOps.exif_transpose(picture))


def test_a_tag_of_the_wrong_type_does_not_hide_the_orientation(tmp_path):
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert read_image(tmp_path / "photo.jpg").size == (4, 8)


@pytest.mark.parametrize(
    ("exif", "text", "turned"),
    [
        (b"no header here", {}, False),
        (b"II*\0\xff", {}, False),
        (b"", {"Raw profile type exif": "\n\n\nnot hex"}, False),
        (b"", {"xmp": "<x/>"}, False),
        (b"", {"xmp": '<x tiff:Orientation="6"/>'}, True),
        (b"no header here", {"XML:com.adobe.xmp": "<tiff:Orientation>6<"}, True),
    ],
)
def test_odd_metadata_leaves_the_pixels_readable(tmp_path, exif, text, turned):
    pixels, chunks = noise(4, 8, 3), PngImagePlugin.PngInfo()
    for key, value in text.items():
        chunks.add_text(key, value)
    Image.fromarray(pixels).save(tmp_path / "odd.png", exif=exif, pnginfo=chunks)
    assert np.array_equal(read_image(tmp_path / "odd.png"), np.rot90(pixels, -turned))


@pytest.mark.parametrize("size", [(30000, 1), (2, 2001)])
def test_a_thin_strip_is_refused_by_name(tmp_path, size):
    Image.new("L", size).save(tmp_path / "strip.png")
    with pytest.raises(UserError, match=r"strip\.png .*at most 1000 times"):
        read_image(tmp_path / "strip.png")


@pytest.mark.parametrize("kept_bytes", [0, 20, 900])
def test_a_broken_image_is_named(tmp_path, kept_bytes):
    path = tmp_path / "cut.jpg"
    Image.fromarray(noise(64, 64, 3)).save(path)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"cut\.jpg"):
        read_image(path)


def test_listing_finds_images_at_any_depth_and_nothing_else(tmp_path):
    for name in ["top.PNG", "b/c/é 2.jpeg", "a/1.JPEG", "a/._1.JPEG", "__MACOSX/a/1.JPEG"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9)).save(tmp_path / name)
    (tmp_path / "a" / "Thumbs.db").touch()
    (tmp_path / "a" / "circle").symlink_to(tmp_path)
    assert list_images(tmp_path) == ["a/1.JPEG", "b/c/é 2.jpeg", "top.PNG"]


def test_a_folder_without_images_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        list_images(tmp_path)


def test_listing_names_the_pictures_that_it_cannot_read(tmp_path):
    (tmp_path / "a.HEIC").touch()
    with pytest.raises(UserError, match=r"a\.HEIC.*convert"):
        list_images(tmp_path)
    for name in "b.jpg", "b.nef":
        (tmp_path / name).touch()
    with pytest.warns(UserWarning, match=r"1 file .*\(a\.HEIC\)"):
        assert list_images(tmp_path) == ["b.jpg"]


def test_the_default_preprocessing_is_torchvisions_for_imagenet():
    from torchvision.models import ResNet18_Weights

    image = Image.fromarray(noise(300, 401, 3))
    expected = ResNet18_Weights.IMAGENET1K_V1.transforms()(image)
    np.testing.assert_allclose(Preprocessing()(image), expected, atol=1e-6)
