"""Ray itself is imported only by ray_cluster.py and its children, cut off from any network."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.study.executors.commands import Command
from tests.study.reporting.samples import trial
from trimnorm.errors import UserError
from trimnorm.study.executors import ray as executor
from trimnorm.study.store.records import load_trial

STUDY = """
[data]
name = "fashion-mnist-small"
train_limit = 200
val_limit = 50

[model]
name = {models}

[train]
steps = 12
batch_size = 16
eval_at = [4]

[arms.filtered]
norm = "filtered"
threshold = 2
"""

NETWORKS = '''
import os, time
from pathlib import Path
from torch import nn

def note_step(network, inputs):
    """Log the process of each step. At the 6th and 8th, wait for the test to send its signal."""
    if network.training and "STEP_LOG" in os.environ:
        log = Path(os.environ["STEP_LOG"])
        with log.open("a") as file:
            print(os.getpid(), file=file)
        if len(log.read_text().split()) in (6, 8):
            waiting = log.with_name("waiting")
            waiting.touch()
            while waiting.exists():
                time.sleep(0.05)

def sound():
    layers = nn.Flatten(), nn.Linear(784, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 10)
    network = nn.Sequential(*layers)
    network.register_forward_pre_hook(note_step)
    return network

def deadly():
    os._exit(1)
'''

SWEEP = ["sweep", "--device", "cpu", "--threads", "1"]


@pytest.fixture(autouse=True)
def no_cluster_named(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)


@pytest.fixture
def unshare():
    """The command that runs another in a new network namespace."""
    command = ["unshare", "--net"]
    if shutil.which("unshare"):
        command += ["--map-root-user"] * (os.geteuid() != 0)
        if subprocess.run([*command, "true"]).returncode == 0:
            return command
    reason = "Ray may start only in a network namespace, and unshare cannot make one here"
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def signal_waiting_worker(sweep, log, number):
    waiting, deadline = log.with_name("waiting"), time.monotonic() + 600
    while not waiting.exists():
        assert sweep.poll() is None, "the sweep ended early"
        assert time.monotonic() < deadline, "no worker came"
        time.sleep(0.05)
    os.kill(int(log.read_text().split()[-1]), number)
    waiting.unlink()


def trials_in(folder):
    return json.loads((folder / "summary.json").read_bytes())["trials"]


@pytest.mark.slow
def test_a_lost_worker_goes_on_from_its_checkpoint_to_the_weights_of_a_local_run(tmp_path, unshare):
    (tmp_path / "networks.py").write_text(NETWORKS)
    (tmp_path / "local.toml").write_text(STUDY.format(models='"networks:sound"'))
    (tmp_path / "ray.toml").write_text(STUDY.format(models='["networks:sound", "networks:deadly"]'))
    here = [str(tmp_path / "local.toml"), "--out", str(tmp_path / "local"), "--workers", "0"]
    code, printed = Command("trimnorm", [*SWEEP, *here]).finish()
    assert code == 0, printed

    log = tmp_path / "steps"
    cluster = [*unshare, sys.executable, Path(__file__).with_name("ray_cluster.py")]
    trimnorm = [sys.executable, "-m", "trimnorm"]
    sweep = subprocess.Popen(
        [*cluster, *trimnorm, *SWEEP, "ray.toml", "--out", "ray", "--executor", "ray"],
        cwd=tmp_path,
        env=os.environ | {"STEP_LOG": str(log)},
        start_new_session=True,
    )
    try:
        signal_waiting_worker(sweep, log, signal.SIGKILL)
        signal_waiting_worker(sweep, log, signal.SIGTERM)
        assert sweep.wait(timeout=600) == 1  # the deadly trial failed
    finally:
        with suppress(ProcessLookupError):
            os.killpg(sweep.pid, signal.SIGKILL)

    (local,), (sound, deadly) = trials_in(tmp_path / "local"), trials_in(tmp_path / "ray")
    assert local["status"] == sound["status"] == "finished"
    assert sound["weights_sha256"] == local["weights_sha256"]
    assert sound["metrics"] == local["metrics"]
    # Steps 1 to 6; then 5 and 6, from the checkpoint at 4; then 7 to 12, as SIGTERM saved at 6.
    assert list(Counter(log.read_text().split()).values()) == [6, 2, 6]
    assert deadly["status"] == "failed"
    assert "worker was lost on every attempt" in deadly["error"]


@pytest.mark.parametrize(
    "address", ["local", "head", "head:port", "ray://head", "http://head:8265"]
)
def test_an_address_that_names_no_cluster_is_refused(address):
    with pytest.raises(UserError, match="names no Ray cluster"):
        executor.check(address)


def test_no_cluster_is_started_when_none_is_named(monkeypatch):
    with pytest.raises(UserError, match="--address or RAY_ADDRESS"):
        executor.check(None)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    for address in (None, "auto"):
        with pytest.raises(UserError, match="names no Ray cluster"):
            executor.check(address)


def test_a_port_where_nothing_listens_is_refused_at_once():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(UserError, match=f"no Ray cluster answers at {address}"):
            executor.check(address)
        ours.listen()
        executor.check(f"ray://{address}")


def test_a_numbered_gpu_is_refused(tmp_path):
    with pytest.raises(UserError, match="cuda:1"):
        executor.run(tmp_path, [], address=None, device="cuda:1", threads=1)


def test_a_node_that_cannot_see_the_folder_says_so(tmp_path):
    with pytest.raises(UserError, match="every node mounts"):
        executor._run_on_worker(tmp_path / "elsewhere", trial("control", 0), "cpu", 1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("offers", "device", "threads", "cpus", "gpus", "waits"),
    [
        ([{"CPU": 64}], "auto", None, 16, 0, False),
        ([{"CPU": 4}, {}], "auto", None, 4, 0, False),
        ([{"CPU": 64}, {"CPU": 8, "GPU": 2}], "auto", None, 8, 1, False),
        ([{"CPU": 64}, {"CPU": 8, "GPU": 2}], "cpu", 32, 32, 0, False),
        ([{"CPU": 1}], "auto", 8, 8, 0, True),  # for an autoscaler to provide
        ([{"CPU": 2}], "cuda", 16, 16, 1, True),
    ],
)
def test_a_trial_reserves_what_is_asked_for_or_else_what_a_node_has(
    monkeypatch, capsys, offers, device, threads, cpus, gpus, waits
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    nodes = [{"Alive": True, "Resources": offer} for offer in offers]
    nodes.append({"Alive": False, "Resources": {"CPU": 128, "GPU": 8}})
    assert executor.resources(nodes, device, threads) == {"num_cpus": cpus, "num_gpus": gpus}
    assert ("trials wait" in capsys.readouterr().err) == waits


class RayError(Exception):
    pass


class OutOfMemoryError(RayError):
    pass


class StandIn:
    """Ray's interface on one node, which runs no task and kills the first few for memory."""

    exceptions = SimpleNamespace(RayTaskError=(), RaySystemError=(), RayError=RayError)

    def __init__(self, offer, kills=0):
        self.offer, self.kills, self.devices = offer, kills, []

    def init(self, **_):
        pass

    shutdown = init

    def nodes(self):
        return [{"Alive": True, "Resources": self.offer}]

    def remote(self, **options):
        self.options = options
        return lambda _: SimpleNamespace(remote=self.submit)

    def submit(self, folder, trial, device, threads):
        self.devices.append(device)
        return len(self.devices)

    def wait(self, results, timeout):
        return results[:1], results[1:]

    def get(self, result):
        if result <= self.kills:
            raise OutOfMemoryError


def run_on(ray, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", ray)
    executor.run(folder, [trial("control", 0)], address="auto", device="auto", threads=1)
    return load_trial(folder, trial("control", 0))


@pytest.mark.parametrize(("gpus", "device"), [(0, "cpu"), (1, "cuda")])
def test_a_trial_gets_a_fresh_worker_and_no_gpu_but_its_own(tmp_path, monkeypatch, gpus, device):
    run_on(ray := StandIn({"CPU": 2, "GPU": gpus}), tmp_path, monkeypatch)
    assert (ray.options["max_calls"], ray.options["num_gpus"], ray.devices) == (1, gpus, [device])


@pytest.mark.parametrize("kills", [3, 4, 100])
def test_a_trial_killed_for_memory_is_retried_three_times(tmp_path, monkeypatch, kills):
    record = run_on(ray := StandIn({"CPU": 2}, kills), tmp_path, monkeypatch)
    assert (len(ray.devices), ray.options["max_retries"]) == (4, 0)
    assert ("OutOfMemoryError" in (record.error or "")) == (kills > 3)
