"""Three real processes on gloo against one process on the joined batch."""

import pytest
import torch
from torch import nn

import trimnorm
from tests.layers import ranks
from tests.layers.ranks import RANKS, SCENARIOS, joined_batch, train_step
from tests.processes import run_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(ranks.main, RANKS, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def assert_equal_one_process(parts, name, samples=slice(None)):
    batch = [tensor[samples] for tensor in joined_batch(name)]
    layer = trimnorm.SyncFilteredBatchNorm(4, dtype=torch.float64, **SCENARIOS[name][2])
    with trimnorm.backend("reference"):
        want, _ = train_step(layer, *batch)
    for key, expected in want.items():
        values = [part.get(key, part.get(f"_orig_mod.{key}")) for part in parts]
        if key in ("y", "x", "residual"):
            got = torch.cat(values)
        elif key in ("weight", "bias"):
            got = sum(values)
        else:
            got = values[0]
            assert all(torch.equal(got, value) for value in values), "the same on every rank"
        size = max([1, *expected.nan_to_num().abs().flatten().tolist()]) if key == "x" else 1
        torch.testing.assert_close(
            got, expected, rtol=2e-5, atol=2e-5 * size, equal_nan=True, check_dtype=False
        )


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("backend", ranks.BACKENDS)
def test_ranks_equal_one_process_with_the_same_collectives(found, backend, name):
    parts, collectives = zip(*(rank[backend, name] for rank in found), strict=True)
    assert_equal_one_process(parts, name)
    assert set(collectives) == {(1 if name == "no filtering" else 2, 1)}


def test_eval_mode_makes_no_collective(found):
    assert {rank["eval"][1] for rank in found} == {(0, 0)}


def test_compiles_whole(found):
    assert_equal_one_process([rank["compiled"][0] for rank in found], "uneven")


def test_each_process_group_joins_only_its_ranks(found):
    parts = [rank["groups"][0] for rank in found]
    assert_equal_one_process(parts[:2], "uneven", slice(0, 4))
    assert_equal_one_process(parts[2:], "uneven", slice(4, None))


def test_distributed_data_parallel_gives_one_processs_gradients(found):
    model, (x, grad, _) = ranks.small_model(trimnorm.FilteredBatchNorm2d), joined_batch("uneven")
    model(x).backward(grad)
    for rank in found:
        want = [parameter.grad for parameter in model.parameters()]
        torch.testing.assert_close(rank["ddp"], want, rtol=1e-4, atol=1e-4)


def test_without_a_process_group_it_is_the_plain_layer():
    layer, x = trimnorm.SyncFilteredBatchNorm(4), joined_batch("uneven")[0]
    assert not isinstance(layer, nn.SyncBatchNorm)  # which DistributedDataParallel refuses on a CPU
    assert torch.equal(layer(x), trimnorm.FilteredBatchNorm2d(4)(x))
