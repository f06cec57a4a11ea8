import numpy as np
import pytest
from PIL import Image

from tests.datasets.files import noise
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


def test_a_photo_taken_sideways_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "photo.jpg", exif=exif)
    assert read_image(tmp_path / "photo.jpg").size == (4, 8)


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
    files = list_images(tmp_path)
    found = [(file.name, file.label) for file in files]
    assert found == [("a/1.JPEG", "a"), ("b/c/é 2.jpeg", "c"), ("top.PNG", None)]
    assert Preprocessing(8, 8)(read_image(files[2].path)).shape == (3, 8, 8)


def test_a_folder_without_images_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no images"):
        list_images(tmp_path)


def test_the_default_preprocessing_is_torchvisions_for_imagenet():
    from torchvision.models import ResNet18_Weights

    image = Image.fromarray(noise(300, 401, 3))
    expected = ResNet18_Weights.IMAGENET1K_V1.transforms()(image)
    np.testing.assert_allclose(Preprocessing()(image), expected, atol=1e-6)
