import gc
import tracemalloc

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from tests.inspection.helpers import gaussian_batches, planted_batches, small_net
from trimnorm.errors import UserError
from trimnorm.inspection import inspect
from trimnorm.inspection.measure import collector


def first_layer(batches, model=None, **options):
    return inspect(model or nn.BatchNorm2d(3), batches, **options).to_dict()["layers"][0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_planted_outliers_are_traced_to_input_channel_and_place(dtype):
    layer = first_layer([x.to(dtype) for x in planted_batches()], nn.BatchNorm2d(3).to(dtype))
    first, second = layer["top_inputs"][:2]
    assert (first["index"], first["channel"], first["position"]) == (13, 2, [5, 1])
    assert first["z"] == pytest.approx(-layer["max_z"])
    assert (second["index"], second["channel"]) == (2, 0)
    assert [each["channel"] for each in layer["worst_channels"]] == [2, 0, 1]


def test_top_inputs_are_those_of_a_full_sort():
    batches = gaussian_batches(6)
    z = torch.cat(
        [nn.functional.batch_norm(x.double(), None, None, training=True) for x in batches]
    )
    layer = first_layer(batches)
    expected = z.abs().amax((1, 2, 3)).topk(10)
    assert [hit["index"] for hit in layer["top_inputs"]] == expected.indices.tolist()
    assert [abs(hit["z"]) for hit in layer["top_inputs"]] == pytest.approx(expected.values.tolist())
    for channel in layer["worst_channels"]:
        expected = z[:, channel["channel"]].abs().amax((1, 2)).topk(5)
        assert [hit["index"] for hit in channel["top_inputs"]] == expected.indices.tolist()


def test_specificity_counts_outliers_by_input_and_class():
    x = torch.linspace(-1, 1, 20 * 400).reshape(20, 1, 20, 20)
    for row in range(8):
        x[row, 0, 0, : 3 if row == 0 else 1] = 30 - row
    labels = torch.tensor([7] * 4 + [1] * 16)
    (channel,) = first_layer([(x, labels)], nn.BatchNorm2d(1))["worst_channels"]
    assert channel["outliers"] == 10
    assert (channel["top_inputs_share"], channel["even_share"]) == (0.7, 0.25)
    assert channel["top_class"] == {"label": 7, "share": 0.6, "even_share": 0.2}


def test_inputs_take_the_users_ids():
    ids = [f"photo-{index}" for index in range(24)]
    assert first_layer(planted_batches(), ids=ids)["top_inputs"][0]["id"] == "photo-13"
    named = [(x, None, ids[8 * i : 8 * i + 8]) for i, x in enumerate(planted_batches())]
    assert first_layer(named)["top_inputs"][0]["id"] == "photo-13"
    with pytest.raises(UserError, match="20 entries"):
        first_layer(planted_batches(), ids=ids[:20])


def test_an_image_folder_read_in_order_gives_file_names(tmp_path):
    (tmp_path / "cats").mkdir()
    for name in "abc":
        image = Image.new("RGB", (8, 8))
        image.putpixel((1, 1), (255 if name == "b" else 9, 0, 0))
        image.save(tmp_path / "cats" / f"{name}.png")
    images = ImageFolder(tmp_path, to_tensor)
    assert first_layer(DataLoader(images, 3))["top_inputs"][0]["id"].endswith("b.png")
    assert first_layer(DataLoader(images, 3, shuffle=True))["top_inputs"][0]["id"] is None


def test_the_worst_inputs_keep_their_pictures_when_room_runs_out(monkeypatch):
    monkeypatch.setattr(collector, "MOST_THUMBNAILS", 2)
    record = inspect(nn.BatchNorm2d(3), planted_batches()).to_dict()
    for hit in record["layers"][0]["top_inputs"]:
        assert record["thumbnails"][str(hit["index"])].startswith("data:image/jpeg")


@pytest.mark.slow
def test_memory_does_not_grow_with_ten_times_the_batches():
    model = small_net()

    def batches(count):
        for _ in range(count):
            gc.collect(0)  # torch's tree_map leaves small cycles, which are garbage and no growth
            yield torch.randn(8, 3, 12, 12), torch.arange(8) % 2

    def peak(count):
        gc.collect()
        tracemalloc.start()
        inspect(model, batches(count))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # fills the caches
    # Until some 30 batches, the top lists and Python's own free lists are still filling.
    assert peak(300) < peak(30) + 50_000


def test_a_vector_ahead_of_the_images_is_not_taken_for_the_inputs():
    batches = [{"weights": torch.ones(3), "images": x} for x in planted_batches()]
    found = inspect(nn.BatchNorm2d(3), batches, forward=lambda model, batch: model(batch["images"]))
    record = found.to_dict()
    assert (record["inputs"], record["layers"][0]["top_inputs"][0]["index"]) == (24, 13)
    assert "13" in record["thumbnails"]


def test_a_transformers_padded_batch_is_traced_to_its_inputs():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    (x,) = gaussian_batches(1, (6, 20, 8))
    x[4, 2, 1] = 100
    padding = torch.arange(20) >= torch.arange(10, 16)[:, None]
    found = first_layer(
        [x],
        nn.TransformerEncoder(layer, 1),
        forward=lambda model, x: model(x, src_key_padding_mask=padding),
    )
    assert found["top_inputs"][0]["index"] == 4
    assert torch.backends.mha.get_fastpath_enabled()
