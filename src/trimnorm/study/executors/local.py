"""Trials in worker processes on this machine, so that a hard crash costs only its own trial."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from trimnorm.common.devices import choose_device
from trimnorm.common.processes import children_deaf_to, end_with_parent
from trimnorm.errors import UserError
from trimnorm.study.store.folder import record_failure
from trimnorm.study.store.records import Trial
from trimnorm.study.training.preflight import check_trial, trials_to_check
from trimnorm.study.training.signals import stop_at_once
from trimnorm.study.training.trial import run_trial


class _Action(Enum):
    CHECK = auto()
    TRY = auto()  # run it, unless another sweep has it
    WAIT = auto()  # run it, or wait for the sweep that has it


_Job = tuple[Trial, _Action]


def worker_devices(device: str, workers: int | None) -> list[str]:
    """One worker for each GPU, or one for the CPU; more than that take the devices in turn."""
    chosen = choose_device(device)
    devices = [str(chosen)]
    if chosen.type == "cuda" and chosen.index is None:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    count = len(devices) if workers is None else workers
    return [devices[index % len(devices)] for index in range(count)]


def run_here(folder: Path, trials: Sequence[Trial], *, device: str, threads: int) -> None:
    for trial in trials_to_check(trials):
        check_trial(trial, choose_device(device), threads)
    for wait_for_others in False, True:  # first those that no other sweep has
        trials = [
            trial
            for trial in trials
            if run_trial(folder, trial, device=device, threads=threads, wait=wait_for_others)
            == "running"
        ]


def run(folder: Path, trials: Sequence[Trial], *, devices: Sequence[str], threads: int) -> None:
    with _workers(folder, devices[: len(trials)], threads) as workers:
        _hand_out(workers, trials_to_check(trials), _Action.CHECK)
        _hand_out(workers, trials, _Action.TRY)


def check(folder: Path, trials: Sequence[Trial], *, threads: int) -> None:
    """The checks of `run` alone, for trials that will train elsewhere."""
    with _workers(folder, ["cpu"], threads) as workers:
        _hand_out(workers, trials_to_check(trials), _Action.CHECK)


def _hand_out(workers: list["_Worker"], trials: Sequence[Trial], action: _Action) -> None:
    jobs: deque[_Job] = deque((trial, action) for trial in trials)
    while True:
        for worker in workers:
            if jobs and worker.job is None:
                worker.give(jobs.popleft())
        busy = [worker for worker in workers if worker.job is not None]
        if not busy:
            return
        # The timeout finds a dead worker whose data loaders still hold its pipe open.
        wait([worker.connection for worker in busy], timeout=1)
        for worker in busy:
            if (job := worker.job) and worker.poll() == "running":
                jobs.append((job[0], _Action.WAIT))


@contextmanager
def _workers(folder: Path, devices: Sequence[str], threads: int) -> Iterator[list["_Worker"]]:
    workers = [_Worker(folder, device, threads) for device in devices]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()


class _Worker:
    """A process that runs one trial after another. It is replaced after a crash."""

    connection: Connection

    def __init__(self, folder: Path, device: str, threads: int) -> None:
        self.folder, self.device, self.threads = folder, device, threads
        self.job: _Job | None = None
        self.process: multiprocessing.process.BaseProcess | None = None

    def give(self, job: _Job) -> None:
        if self.process is None or not self.process.is_alive():
            # Not forked: neither CUDA nor a thread pool survives a fork.
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, self.folder, self.device, self.threads)
            )
            with children_deaf_to(signal.SIGINT):
                process.start()
                self.process = process
            theirs.close()
        self.job = job
        with suppress(ConnectionError):  # `poll` reports the death
            self.connection.send(job)

    def poll(self) -> str | None:
        """The status of its trial, once there is one."""
        assert self.process is not None
        assert self.job is not None
        if self.process.is_alive() and not self.connection.poll():
            return None
        (trial, action), self.job = self.job, None
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                outcome = self.connection.recv()
                if isinstance(outcome, UserError):
                    raise outcome
                if outcome == "failed":
                    # After a CUDA error, every later call in that process fails too.
                    self.stop()
                    self.join()
                return outcome
        self.process.join()
        if action is not _Action.CHECK:
            record_failure(self.folder, trial, _describe_death(self.process.exitcode or 0))
        return "failed"

    def stop(self) -> None:
        if self.process is not None:
            self.connection.close()
            if self.job is not None:
                self.process.terminate()  # it saves a checkpoint first

    def join(self) -> None:
        if self.process is not None:
            try:
                self.process.join()
            except KeyboardInterrupt:
                self.process.kill()
                raise


def _describe_death(exit_code: int) -> str:
    if exit_code >= 0:
        return f"the worker process ended with exit code {exit_code}"
    hint = "; it may have run out of memory" if exit_code == -signal.SIGKILL else ""
    return f"the worker process was ended by a signal ({signal.strsignal(-exit_code)}){hint}"


def _serve(connection: Connection, folder: Path, device: str, threads: int) -> None:
    # Data loaders should start their workers the usual way, not as this process was started.
    multiprocessing.set_start_method(None, force=True)
    end_with_parent()
    with suppress(KeyboardInterrupt, EOFError, ConnectionError), stop_at_once():
        while True:
            try:
                connection.send(_carry_out(connection.recv(), folder, device, threads))
            except UserError as error:
                connection.send(UserError(str(error)))


def _carry_out(job: _Job, folder: Path, device: str, threads: int) -> str:
    trial, action = job
    if action is _Action.CHECK:
        check_trial(trial, choose_device(device), threads)
        return "checked"
    return run_trial(folder, trial, device=device, threads=threads, wait=action is _Action.WAIT)
