import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.datasets.files import joined, write_image_folders
from trimnorm.datasets import DataConfig, load_data
from trimnorm.datasets.workers import workers_kept
from trimnorm.errors import UserError

USER_DATA = """
import random
import numpy as np
import torch

class Jittered(torch.utils.data.Dataset):
    def __init__(self, count):
        self.rows = torch.randn(count, 4)
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return self.rows[index] + torch.rand(4) + random.random() + np.random.rand(), index % 3

def make():
    return Jittered(24), Jittered(9)
"""


@pytest.fixture(scope="module", params=["resident", "streamed", "user"])
def load(request, tmp_path_factory):
    """Loads 24 training and 9 validation samples."""
    base = tmp_path_factory.mktemp("data")
    if request.param == "user":
        (base / "jittered.py").write_text(USER_DATA)
        config = DataConfig("jittered:make")
    else:
        write_image_folders(base, side=16 if request.param == "resident" else 72)
        config = DataConfig(path=".", image_size=16)
    return lambda **keys: load_data(replace(config, **{"workers": 0} | keys), base)


def epoch(data, batch_size=6, **keys):
    return joined(data.train_batches(batch_size, **{"seed": 1, "epoch": 2} | keys))[0]


def test_batches_neither_read_nor_move_the_global_generators(load):
    def run(seed):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        return epoch(load(val_limit=seed)), (
            torch.rand(1).item(),
            random.random(),
            np.random.rand(),
        )

    (first, _), (second, draws) = run(1), run(2)
    assert torch.equal(first, second)
    torch.manual_seed(2), random.seed(2), np.random.seed(2)
    assert draws == (torch.rand(1).item(), random.random(), np.random.rand())


def test_an_epoch_resumes_at_any_step_with_the_same_bits(load):
    data = load(corrupt_fraction=0.25)
    for start in range(4):
        assert torch.equal(epoch(data, start=start), epoch(data)[6 * start :])
    assert list(data.train_batches(6, seed=1, epoch=2, start=4)) == []


def test_each_epoch_and_seed_augments_anew(load):
    def values(**keys):
        return epoch(load(), **keys).flatten().sort().values

    assert not torch.equal(values(), values(seed=2))
    assert not torch.equal(values(), values(epoch=3))


def test_the_ranks_together_hold_the_batch_of_one_process(load):
    data = load(corrupt_fraction=0.25)
    shards = [epoch(data, rank=rank, world_size=3).unflatten(0, (4, 2)) for rank in range(3)]
    assert torch.equal(torch.cat(shards, dim=1).flatten(0, 1), epoch(data))


def test_workers_do_not_change_the_batches(load):
    assert torch.equal(epoch(load(workers=2)), epoch(load(workers=0)))


def test_kept_workers_let_an_epoch_go_on_after_another_has_been_read(load):
    data = load(workers=1)
    expected = epoch(load())
    with workers_kept():
        batches = data.train_batches(6, seed=1, epoch=2)
        first = next(batches)
        assert torch.equal(epoch(data), expected)
        assert torch.equal(joined([first, *batches])[0], expected)
        assert torch.equal(epoch(data), expected)


@pytest.mark.parametrize("world_size", [2, 4, 12])
def test_validation_shards_hold_each_sample_once(load, world_size):
    data = load()
    shards = [data.val_batches(4, rank=rank, world_size=world_size) for rank in range(world_size)]
    sharded = joined(batch for shard in shards for batch in shard)
    assert len(sharded[0]) == data.info.val_size == 9
    assert all(map(torch.equal, sharded, joined(data.val_batches(9))))


@pytest.mark.parametrize(("batch_size", "sizes"), [(23, [23]), (12, [12, 12]), (64, [24])])
def test_no_training_batch_is_a_leftover(load, batch_size, sizes):
    assert [batch.size for batch in load().train_batches(batch_size, seed=0, epoch=0)] == sizes
    assert load().steps_per_epoch(batch_size) == len(sizes)


def test_a_batch_that_ranks_cannot_share_is_refused(load):
    with pytest.raises(UserError, match="multiple of 4"):
        load().steps_per_epoch(6, world_size=4)


def test_corruption_multiplies_its_share_of_the_training_inputs_only(load):
    clean, corrupted = load(), load(corrupt_fraction=0.25, corrupt_scale=8)
    changed = (epoch(clean) != epoch(corrupted)).flatten(1).any(1)
    assert changed.sum() == 6
    assert torch.equal(epoch(corrupted)[changed], 8 * epoch(clean)[changed])
    assert torch.equal(joined(clean.val_batches(9))[0], joined(corrupted.val_batches(9))[0])


def test_the_same_images_are_corrupted_in_every_epoch(tmp_path):
    config = DataConfig("fashion-mnist-small", train_limit=200, augment=False)
    data = load_data(replace(config, corrupt_fraction=0.02), tmp_path)

    def corrupted(**keys):
        peaks = epoch(data, 50, **keys).flatten(1)
        return sorted(peaks[peaks.amax(1) > 20].sum(1).tolist())

    assert len(corrupted()) == 4
    assert corrupted(epoch=0) == corrupted(epoch=1) != corrupted(seed=5)
