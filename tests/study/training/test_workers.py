"""A trial whose data is read by worker processes."""

import multiprocessing
import os
import signal
from multiprocessing import forkserver

import pytest
import torch

from tests.processes import Process
from tests.study.executors.commands import start_sweep
from tests.study.studies import sweep, train
from trimnorm.errors import UserError
from trimnorm.study.store.records import load_study

pytestmark = pytest.mark.slow

ROWS = """
import os
import signal
import threading
from pathlib import Path

import torch

def make(locked=False):
    class Rows(torch.utils.data.Dataset):
        classes = ["even", "odd"]

        def __init__(self, count):
            self.images, self.reads = torch.randn(count, 1, 8, 8), 0
            self.jitter = lambda image: image + torch.rand(())
            self.lock = threading.Lock() if locked else None

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            if torch.utils.data.get_worker_info():
                Path(__file__).with_name(f"worker-{os.getpid()}").touch()
                self.reads += 1
                number, _, place = os.environ.get("FAULT", "").partition("@")
                if place == f"{len(self)}:{self.reads}":
                    os.killpg(0, int(number))
            return self.jitter(self.images[index]), index % 2

    return Rows(64), Rows(31)
"""
OWN = "data.name=rows:make", "train.epochs=3"


@pytest.fixture(autouse=True)
def rows(tmp_path):
    (tmp_path / "rows.py").write_text(ROWS)


@pytest.fixture
def unforked_workers(monkeypatch):
    """All that they need is pickled, as on macOS and under Python 3.14."""
    context = multiprocessing.get_context("forkserver")
    forkserver.ensure_running()  # now, or later tests' processes would inherit the workers' mask
    monkeypatch.setattr(torch.multiprocessing, "Process", Process)
    for name in "Queue", "Event":
        monkeypatch.setattr(torch.multiprocessing, name, getattr(context, name))


def test_unforked_workers_take_a_lambda_and_start_once_for_a_trial(tmp_path, unforked_workers):
    alone = train(tmp_path, *OWN, "data.workers=0", out="alone")
    record = train(tmp_path, *OWN, "data.workers=1")
    assert record.status == "finished", record.error
    assert (record.weights_sha256, record.history) == (alone.weights_sha256, alone.history)
    started = [int(file.name.removeprefix("worker-")) for file in tmp_path.glob("worker-*")]
    assert len(started) == 2  # for training and for validation
    for worker in started:
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)


def test_data_that_no_worker_can_take_is_refused_with_the_remedy(tmp_path, unforked_workers):
    with pytest.raises(UserError, match=r"lock.*data\.workers = 0"):
        train(tmp_path, *OWN, "data.workers=1", "data.args.locked=true")


@pytest.mark.parametrize(
    ("number", "place"),
    [(signal.SIGTERM, "64:40"), (signal.SIGINT, "31:5")],
    ids=["SIGTERM in training", "Ctrl-C in validation"],
)
def test_a_signal_to_every_process_leaves_a_checkpoint(tmp_path, number, place):
    overrides, fault = (*OWN, "data.workers=1"), f"{int(number)}@{place}"
    code, printed = start_sweep(tmp_path, overrides, "--workers", "0", fault=fault).finish()
    assert code == 128 + number, printed
    assert "Traceback" not in printed
    (checkpoint,) = tmp_path.glob("out/*/checkpoint.pt")
    assert 0 < torch.load(checkpoint)["journal"]["step"] <= 4

    sweep(tmp_path, *OWN, "data.workers=0")
    unbroken = train(tmp_path, *OWN, "data.workers=0", out="unbroken")
    assert load_study(tmp_path / "out").trials[0].history == unbroken.history
