"""`--limit` reads only what it needs."""

import tracemalloc

import numpy as np
import torch

from tests.datasets.files import write_image_folders
from trimnorm.datasets import DataConfig, Preprocessing, examples
from trimnorm.datasets.examples import Feed, from_path, from_trial

COUNTED = """
import torch
READ = []

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 5000
    def __getitem__(self, index):
        READ.append(index)
        return torch.ones(2), index % 2

def make():
    return Rows(), Rows()
"""


def test_a_few_rows_of_a_huge_array_take_no_memory(tmp_path):
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.float32, (50_000_000, 2))  # sparse
    tracemalloc.start()
    batches = list(from_path(tmp_path / "huge.npy").batches(Feed(32, 64)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    rows = {int(name.removeprefix("row ")) for batch in batches for name in batch.ids}
    assert len(rows) == 64
    assert max(rows) - min(rows) > 25_000_000


def test_only_the_chosen_images_are_opened(tmp_path, monkeypatch):
    write_image_folders(tmp_path, 8)
    opened, open_image = set(), examples.Image.open
    monkeypatch.setattr(examples.Image, "open", lambda path: opened.add(path) or open_image(path))
    (batch,) = from_path(tmp_path).batches(Feed(4, 3, Preprocessing(8, 8, crop=False)))
    assert opened == {tmp_path / name for name in batch.ids}


def test_a_trial_s_own_samples_are_not_scanned(tmp_path):
    (tmp_path / "counted_rows.py").write_text(COUNTED)
    config = DataConfig("counted_rows:make", workers=0)
    (batch,) = from_trial(config, tmp_path, seed=0).batches(Feed(8, 8))
    assert torch.equal(batch.inputs, torch.ones(8, 2))
    assert len(set(__import__("counted_rows").READ)) <= 9  # and the first, for its shape
