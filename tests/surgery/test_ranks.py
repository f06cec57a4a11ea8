from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.processes import run_ranks
from tests.surgery.models import TARGET, assert_close, images, small_cnn, trained
from trimnorm import backend
from trimnorm.surgery import calibrate, convert

SHARES = [1, 5]


def calibrate_and_step(rank=None):
    """The state after calibration and one step, on a rank's share of the batch or on all of it."""
    torch.manual_seed(0)
    model, x = trained(small_cnn()).double().train(), images().double()
    share, scale = (x, 1) if rank is None else (x.split(SHARES)[rank], len(SHARES))
    with backend("reference"):
        convert(model, sync=rank is not None, fuse=True, **TARGET)
        calibrate(model, [share])
        wrapped = model if rank is None else nn.parallel.DistributedDataParallel(model)
        (scale * wrapped(share).sin().sum()).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    return model.state_dict()


def run_rank(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=120), len(SHARES), rank
    )
    torch.save(calibrate_and_step(rank), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_ranks_calibrate_and_train_as_one_process(tmp_path):
    run_ranks(run_rank, len(SHARES), tmp_path)
    expected = calibrate_and_step()
    for rank in range(len(SHARES)):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, 1e-9)
