"""Trials in worker processes on this machine, so that a hard crash costs only its own trial."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch

from trimnorm.errors import UserError
from trimnorm.study.folder import record_failure
from trimnorm.study.records import Trial
from trimnorm.study.runtime import choose_device
from trimnorm.study.signals import stop_at_once
from trimnorm.study.trial import run_trial

# A trial, and whether to wait for it if another sweep has it.
_Task = tuple[Trial, bool]


def worker_devices(device: str, workers: int | None) -> list[str]:
    """One worker for each GPU, or one for the CPU; more than that take the devices in turn."""
    chosen = choose_device(device)
    devices = [str(chosen)]
    if chosen.type == "cuda" and chosen.index is None:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    count = len(devices) if workers is None else workers
    return [devices[index % len(devices)] for index in range(count)]


def run_here(folder: Path, trials: Sequence[Trial], *, device: str, threads: int) -> None:
    for trial in trials:
        run_trial(folder, trial, device=device, threads=threads)


def run(folder: Path, trials: Sequence[Trial], *, devices: Sequence[str], threads: int) -> None:
    tasks: deque[_Task] = deque((trial, False) for trial in trials)
    workers = [_Worker(folder, device, threads) for device in devices[: len(trials)]]
    try:
        while True:
            for worker in workers:
                if tasks and worker.trial is None:
                    worker.give(tasks.popleft())
            busy = [worker for worker in workers if worker.trial is not None]
            if not busy:
                return
            # The timeout finds a dead worker whose data loaders still hold its pipe open.
            wait([worker.connection for worker in busy], timeout=1)
            for worker in busy:
                if (trial := worker.trial) and worker.poll() == "running":
                    tasks.append((trial, True))
    finally:
        for worker in workers:
            worker.stop()
        for worker in workers:
            worker.join()


class _Worker:
    """A process that runs one trial after another. It is started again if it dies."""

    connection: Connection

    def __init__(self, folder: Path, device: str, threads: int) -> None:
        self.folder, self.device, self.threads = folder, device, threads
        self.trial: Trial | None = None
        self.process: multiprocessing.process.BaseProcess | None = None

    def give(self, task: _Task) -> None:
        if self.process is None or not self.process.is_alive():
            # Not forked: neither CUDA nor a thread pool survives a fork.
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, self.folder, self.device, self.threads)
            )
            # The child inherits the mask, so Ctrl-C cannot break into its imports. Starting the
            # tracker would clear the mask, so that comes first.
            resource_tracker.ensure_running()
            unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                process.start()
                self.process = process
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
            theirs.close()
        self.trial = task[0]
        with suppress(ConnectionError):  # `poll` reports the death
            self.connection.send(task)

    def poll(self) -> str | None:
        """The status of its trial, once there is one."""
        assert self.process is not None
        assert self.trial is not None
        if self.process.is_alive() and not self.connection.poll():
            return None
        trial, self.trial = self.trial, None
        with suppress(EOFError, ConnectionError):
            if self.connection.poll():
                outcome = self.connection.recv()
                if isinstance(outcome, UserError):
                    raise outcome
                return outcome
        self.process.join()
        record_failure(self.folder, trial, _describe_death(self.process.exitcode or 0))
        return "failed"

    def stop(self) -> None:
        if self.process is not None:
            self.connection.close()
            if self.trial is not None:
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
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt, EOFError, ConnectionError), stop_at_once():
        while True:
            trial, wait_for_it = connection.recv()
            try:
                status = run_trial(folder, trial, device=device, threads=threads, wait=wait_for_it)
            except UserError as error:
                connection.send(UserError(str(error)))
            else:
                connection.send(status)


def _end_with_parent() -> None:
    """After `kill -9` of the sweep, a worker must not train on and keep its trial locked."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
