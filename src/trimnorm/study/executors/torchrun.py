"""Run each trial in turn across all the processes that `torchrun` started."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from trimnorm.common.devices import choose_device
from trimnorm.common.replica import Replica
from trimnorm.errors import UserError
from trimnorm.study.store.folder import lock_folder
from trimnorm.study.store.records import DONE, Trial, load_trial
from trimnorm.study.training.preflight import check_trial, trials_to_check
from trimnorm.study.training.trial import record_crash, train

# Ranks wait this long for one another, as while the leader waits for a trial's lock.
TIMEOUT = timedelta(hours=2)


def launched_world_size() -> int:
    """Return how many processes torchrun, or a launcher like it, has started; 1 without one."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


@contextmanager
def joined(device: str) -> Iterator[Replica]:
    """Join the process group, on this rank's own GPU if there are any."""
    chosen = choose_device(device)
    if chosen.type == "cuda":
        chosen = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    # Flags and records travel over gloo even on GPUs, where they would make the host wait.
    backend = "cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT)
    yield Replica(chosen, dist.get_rank(), dist.get_world_size())
    # Not after an error: this would wait for ranks that wait for this one.
    dist.destroy_process_group()


def run(folder: Path, trials: Sequence[Trial], *, replica: Replica, threads: int) -> None:
    """Run the leader's `trials`. A crash is recorded and raised: the ranks are out of step."""
    shared = [trials]
    dist.broadcast_object_list(shared)
    for trial in trials_to_check(shared[0]):  # on every rank: a user's loss may wait for them all
        check_trial(trial, replica.device, threads)
    for trial in shared[0]:
        with lock_folder(folder / trial.folder) if replica.leads else nullcontext():
            records = [load_trial(folder, trial) if replica.leads else None]
            dist.broadcast_object_list(records)
            assert records[0] is not None
            if records[0].status in DONE:
                continue
            try:
                train(folder, records[0], replica, threads)
            except UserError:
                raise
            except Exception as error:
                # The first rank to crash knows the cause. The others only lose their connection,
                # or are ended by torchrun before they notice.
                with lock_folder(folder):
                    if load_trial(folder, trial).status != "failed":
                        record_crash(folder, trial, error)
                raise
