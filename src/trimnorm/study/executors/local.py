"""Run trials on this machine, in worker processes, so that a crash costs only its own trial."""

import multiprocessing
import signal
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from trimnorm.common.devices import choose_device
from trimnorm.common.processes import children_deaf_to, end_with_parent
from trimnorm.errors import UserError
from trimnorm.study.store.records import Trial, record_failure
from trimnorm.study.training.preflight import check_trial, trials_to_check
from trimnorm.study.training.signals import stop_at_once
from trimnorm.study.training.trial import run_trial


class _Action(Enum):
    CHECK = auto()
    TRY = auto()  # run it, unless another sweep has it
    WAIT = auto()  # run it, or wait for the sweep that has it


_Job = tuple[Trial, _Action]


def worker_devices(device: str, workers: int | None) -> list[str]:
    """Return each worker's device. By default each GPU gets one worker, or the CPU does."""
    chosen = choose_device(device)
    devices = [str(chosen)]
    if chosen.type == "cuda" and chosen.index is None:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    count = len(devices) if workers is None else workers
    return [devices[index % len(devices)] for index in range(count)]


def run_here(folder: Path, trials: Sequence[Trial], *, device: str, threads: int) -> None:
    """Check the trials and run them in this process, first those that no other sweep has."""
    for trial in trials_to_check(trials):
        check_trial(trial, choose_device(device), threads)
    for wait_for_others in False, True:
        trials = [
            trial
            for trial in trials
            if run_trial(folder, trial, device=device, threads=threads, wait=wait_for_others)
            == "running"
        ]


def run(
    folder: Path,
    trials: Sequence[Trial],
    *,
    devices: Sequence[str],
    threads: int,
    check_only: bool = False,
) -> None:
    """Check the trials and run them, in a worker for each of `devices`.

    With `check_only` they are not run, as for trials that will train on other machines.
    """
    workers = [_Worker(folder, device, threads) for device in devices[: len(trials)]]
    checks = [(trial, _Action.CHECK) for trial in trials_to_check(trials)]
    runs = [] if check_only else [(trial, _Action.TRY) for trial in trials]
    try:
        for jobs in deque(checks), deque(runs):  # no trial starts until every check has passed
            while True:
                for worker in workers:
                    if jobs and worker.job is None:
                        worker.give(jobs.popleft())
                if not (busy := [worker for worker in workers if worker.job is not None]):
                    break
                # The timeout finds a dead worker whose data loaders still hold its pipe open.
                wait([worker.connection for worker in busy], timeout=1)
                for worker in busy:
                    if (job := worker.job) and worker.poll() == "running":
                        jobs.append((job[0], _Action.WAIT))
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
        """Send it a job, starting its process if none is alive."""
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
        """Return the status of its trial, once there is one."""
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
        code = self.process.exitcode or 0
        cause = f"ended with exit code {code}"
        if code < 0:
            cause = f"was ended by a signal ({signal.strsignal(-code)})"
            cause += "; it may have run out of memory" if code == -signal.SIGKILL else ""
        if action is not _Action.CHECK:
            record_failure(self.folder, trial, f"the worker process {cause}")
        return "failed"

    def stop(self) -> None:
        """Ask it to end."""
        if self.process is not None:
            self.connection.close()
            if self.job is not None:
                self.process.terminate()  # it saves a checkpoint first

    def join(self) -> None:
        """Wait for it to end. Ctrl-C kills it."""
        if self.process is not None:
            try:
                self.process.join()
            except KeyboardInterrupt:
                self.process.kill()
                raise


def _serve(connection: Connection, folder: Path, device: str, threads: int) -> None:
    """Carry out the sweep's jobs in a worker, and answer each with a status or a `UserError`."""
    # Data loaders should start their workers the usual way, not as this process was started.
    multiprocessing.set_start_method(None, force=True)
    end_with_parent()
    with suppress(KeyboardInterrupt, EOFError, ConnectionError), stop_at_once():
        while True:
            trial, action = connection.recv()
            try:
                if action is _Action.CHECK:
                    check_trial(trial, choose_device(device), threads)
                    connection.send("checked")
                else:
                    wait = action is _Action.WAIT
                    status = run_trial(folder, trial, device=device, threads=threads, wait=wait)
                    connection.send(status)
            except UserError as error:
                connection.send(UserError(str(error)))
