"""A trial may be reused only if its data is the same."""

import os
import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset

from tests.datasets.files import write_coco, write_idx_folder, write_image_folders
from trimnorm.common import fingerprints
from trimnorm.datasets import DataConfig, fingerprint_data, load_data, user_data
from trimnorm.migrations.data_fingerprints import released_fingerprint

HERE = DataConfig(path=".")
TABLE = """
from pathlib import Path
import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset, random_split

def labels():
    return [int(label) for label in Path(__file__).with_name("labels.csv").read_text()]

class Held(Dataset):
    def __init__(self):
        self.labels, self.reads = labels(), 0
    def __len__(self):
        return len(self.labels)
    def __getitem__(self, index):
        self.reads += 1
        return torch.rand(4), self.labels[index]

class Lazy(Held):
    def __init__(self):
        self.labels = range(500)
    def __getitem__(self, index):
        return torch.rand(4), labels()[index]

class Unseeded(Held):
    def __getitem__(self, index):
        return np.random.default_rng().random(4), self.labels[index]

def tensors(path=None):
    return random_split(TensorDataset(torch.randn(500, 4), torch.tensor(labels())), [400, 100])
def pairs(path=None): return [[(torch.rand(4), label) for label in labels()]] * 2
def held(path=None): return Held(), Held()
def lazy(path=None): return Lazy(), Lazy()
def unseeded(path=None): return Unseeded(), Unseeded()
"""


@pytest.fixture
def table(tmp_path):
    """Writes 500 labels, of which one may be 1, and returns the fingerprint."""
    module = f"table_{abs(hash(tmp_path))}"
    (tmp_path / f"{module}.py").write_text(TABLE)

    def table(function, changed=None, **keys):
        (tmp_path / "labels.csv").write_text("".join("01"[row == changed] for row in range(500)))
        table.config = DataConfig(f"{module}:{function}", workers=0, **keys)
        return fingerprint_data(table.config, tmp_path)

    return table


@pytest.mark.parametrize("function", ["tensors", "pairs", "held", "lazy"])
def test_a_function_is_judged_by_all_that_it_yields(table, tmp_path, function):
    before = table(function)
    assert before.doubt is None
    assert table(function) == before == load_data(table.config, tmp_path).fingerprint()
    assert table(function, changed=321).digest != before.digest


@pytest.mark.parametrize("function", ["tensors", "pairs"])
def test_samples_in_memory_are_read_whatever_their_size(table, monkeypatch, function):
    monkeypatch.setattr(fingerprints, "BYTE_BUDGET", 1)
    monkeypatch.setattr(user_data, "MAX_SAMPLES_READ", 1)
    found = [table(function, changed) for changed in (None, 0, 250, 499)]
    assert len(set(found)) == 4
    assert not any(each.doubt for each in found)


@pytest.mark.parametrize(
    ("function", "keys", "doubt"),
    [
        ("held", {}, "only 64 of 500 samples"),
        ("lazy", {"path": "labels.csv"}, "only 64 of 500 samples"),
        ("unseeded", {}, "other values each time"),
    ],
)
def test_what_cannot_be_read_whole_says_so_and_still_notices(
    table, monkeypatch, function, keys, doubt
):
    monkeypatch.setattr(user_data, "MAX_SAMPLES_READ", 64)
    found = [table(function, changed, **keys) for changed in (None, None, 0, 250, 499)]
    assert found[0] == found[1]
    assert len(set(found)) == 4
    assert doubt in found[0].doubt


def test_a_trial_notices_a_change_to_what_it_streams(table, tmp_path):
    planned = table("lazy")
    data = load_data(table.config, tmp_path)
    (tmp_path / "labels.csv").write_text("1" * 500)
    assert data.fingerprint() != planned


def test_a_function_s_arithmetic_does_not_depend_on_the_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with user_data.reproducibly():
            assert torch.get_num_threads() == 1
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


def test_held_arrays_of_any_kind_count(tmp_path):
    class Holder(Dataset):
        def __init__(self, held):
            self.held, self.itself = held, self

    def kinds(last):
        values = np.array([[1, 2], [3, last]])
        np.save(tmp_path / "mapped.npy", values)
        yield np.load(tmp_path / "mapped.npy", mmap_mode="r")
        yield from (values.T, values.astype(object), {"a": values.tolist()}, values.astype("M8[s]"))
        yield from (torch.tensor(values).T.bfloat16(), torch.tensor(values)[1:, 1], Holder(values))
        yield torch.sparse_coo_tensor([[0], [0]], [last], (10**7, 10**7), check_invariants=True)

    first, again, other = (
        [fingerprints.digest_values(Holder(held)) for held in kinds(last)] for last in (4, 4, 5)
    )
    assert first == again
    assert fingerprints.digest_values([1, 11]) != fingerprints.digest_values([11, 1])
    assert all(a != b for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize(
    ("write", "file"),
    [
        (write_idx_folder, "t10k-images-idx3-ubyte"),
        (lambda root: write_image_folders(root, 8), "train/bee/3.png"),
        (write_coco, "annotations/instances_val2017.json"),
        (write_coco, "train2017/0.png"),
    ],
)
def test_a_copy_is_the_same_data_until_one_byte_changes(tmp_path, write, file):
    old, new = tmp_path / "old", tmp_path / "new"
    write(old)
    shutil.copytree(old, new, copy_function=shutil.copyfile)
    original = fingerprint_data(HERE, old)
    assert fingerprint_data(HERE, new) == original == (released_fingerprint(HERE, old), None)
    (new / file).write_bytes((new / file).read_bytes()[:-1] + b"?")
    assert fingerprint_data(HERE, new) != original


def test_each_of_over_a_thousand_files_counts_even_if_it_keeps_its_size_and_time(
    tmp_path, monkeypatch
):
    names = [f"{number}.csv" for number in range(1002)]
    for name in names:
        (tmp_path / name).write_text("0")
    monkeypatch.setattr(fingerprints, "_CLOCK_TICK_NS", 0)  # so that digests are remembered
    seen = {fingerprints.fingerprint_files(tmp_path, names)}
    for file in tmp_path / names[1], tmp_path / names[2]:
        stat = file.stat()
        file.write_text("1")
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        seen.add(fingerprints.fingerprint_files(tmp_path, names))
    assert len(seen) == 3


def test_past_the_budget_files_count_by_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "BYTE_BUDGET", 10_000)
    names = ["big", "small"]
    (tmp_path / "big").write_bytes(bytes(9000))
    (tmp_path / "small").write_text("0")
    before = fingerprints.fingerprint_files(tmp_path, names)
    assert "1 of its 2 files were compared only by their size and time" in before.doubt
    os.utime(tmp_path / "small", (1, 1))
    assert fingerprints.fingerprint_files(tmp_path, names) == before
    os.utime(tmp_path / "big", (1, 1))
    assert fingerprints.fingerprint_files(tmp_path, names).digest != before.digest
