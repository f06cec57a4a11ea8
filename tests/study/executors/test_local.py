import multiprocessing
import signal

import pytest
import torch

from tests.processes import Process
from tests.study.executors.commands import start_sweep
from tests.study.studies import FAULTY, FILTERED, summarised, sweep, train
from trimnorm.study.executors.local import worker_devices
from trimnorm.study.store.records import load_study

pytestmark = pytest.mark.slow


@pytest.fixture
def quick_workers(monkeypatch):
    """For tests that use up worker after worker. The others start them as users' sweeps do."""
    monkeypatch.setattr(multiprocessing.get_context("spawn"), "Process", Process)


def saved_step(tmp_path):
    (path,) = tmp_path.glob("out/*/checkpoint.pt")
    return torch.load(path, weights_only=True)["journal"]["step"]


def test_after_kill_9_and_ctrl_c_the_same_command_ends_with_the_same_bits(tmp_path):
    overrides = (*FAULTY, *FILTERED, "train.epochs=3")
    unbroken = train(tmp_path, *overrides, out="unbroken")

    code, printed = start_sweep(tmp_path, overrides, fault="kill-sweep@7").finish()
    assert code == -signal.SIGKILL, printed
    assert (saved_step(tmp_path), load_study(tmp_path / "out").trials[0].steps) == (4, 6)

    code, printed = start_sweep(tmp_path, overrides, fault="ctrl-c@2").finish()
    assert code == 130, printed
    assert "Traceback" not in printed
    assert saved_step(tmp_path) == 6
    assert (tmp_path / "out" / "report.html").exists()

    sweep(tmp_path, *overrides)
    (resumed,) = load_study(tmp_path / "out").trials
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.history == unbroken.history


def test_a_worker_that_dies_costs_only_its_own_trial(tmp_path, quick_workers):
    overrides = (*FAULTY, "model.args=[{crash = false}, {crash = true}]", "seeds=[0, 1]")
    code, _, (_, spared, killed, _) = sweep(tmp_path, *overrides, workers=1)
    assert (code, killed["status"], spared["status"]) == (1, "failed", "finished")
    assert "out of memory" in killed["error"]


def test_a_crash_that_spoils_its_process_costs_only_its_own_trial(
    tmp_path, monkeypatch, quick_workers
):
    monkeypatch.setenv("FAULT", "spoil-process@32")
    _, _, trials = sweep(tmp_path, *FAULTY, "train.batch_size=[32, 16]", workers=1)
    assert [trial["status"] for trial in trials] == ["failed", "finished"]


def test_a_user_s_mistake_in_a_worker_ends_the_sweep_without_a_traceback(tmp_path):
    code, printed = start_sweep(tmp_path, (*FAULTY, "model.args=[{}, {crush = true}]")).finish()
    assert code == 2, printed
    assert "crush" in printed
    assert not list(tmp_path.glob("out/*/checkpoint.pt"))
    assert "Traceback" not in printed


def test_sweeps_that_share_a_folder_give_the_results_of_one(tmp_path):
    overrides = ("seeds=[0, 1, 2]", "train.epochs=10")
    _, _, alone = sweep(tmp_path, *overrides, out="alone")
    flags = [("--workers", "2"), ("--workers", "0"), ("--trial-index", "1")]
    for process in [start_sweep(tmp_path, overrides, *each) for each in flags]:
        code, printed = process.finish()
        assert code == 0, printed
    assert summarised(tmp_path / "out") == alone
    histories = [[t.history for t in load_study(tmp_path / out).trials] for out in ("out", "alone")]
    assert histories[0] == histories[1]


def test_there_is_one_worker_for_each_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert worker_devices("auto", None) == ["cuda:0", "cuda:1"]
    assert worker_devices("cuda", 3) == ["cuda:0", "cuda:1", "cuda:0"]
    assert worker_devices("cuda:1", None) == ["cuda:1"]
    assert worker_devices("cpu", None) == ["cpu"]
