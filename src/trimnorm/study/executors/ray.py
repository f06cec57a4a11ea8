"""Run trials on a Ray cluster that the user names, one task for each.

A cluster is joined, never started: starting one makes Ray look up cloud metadata addresses.
Results travel through the study's folder, which every node must see at the same path.
"""

import importlib.util
import logging
import os
import signal
import socket
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from urllib.parse import urlsplit

import torch

from trimnorm.common.words import count
from trimnorm.errors import UserError
from trimnorm.study.schema import Json
from trimnorm.study.store.records import STUDY_FILE, Trial, record_failure
from trimnorm.study.training.signals import stop_when_ready
from trimnorm.study.training.trial import run_trial

RETRIES = 3  # after a lost worker; each goes on from the trial's last checkpoint
_QUEUED = 1000  # tasks handed to the cluster at a time
_CONNECT_SECONDS = 10
_FORMS = "HOST:PORT of its head node, ray://HOST:PORT, or auto on one of its nodes"


def check(address: str | None) -> None:
    """Refuse an address that names no running cluster; Ray itself would retry for minutes."""
    address = _named(address)
    if importlib.util.find_spec("ray") is None:
        raise UserError('--executor ray needs Ray; run: pip install "trimnorm[ray]"')
    if address == "auto":
        return
    try:
        socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"no Ray cluster answers at {address} ({error}); start it, or correct the address"
        ) from error


def run(
    folder: Path, trials: Sequence[Trial], *, address: str | None, device: str, threads: int | None
) -> None:
    """Run the trials on the cluster, and return once every one has ended."""
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f"Ray picks each trial's GPU: --device must be auto, cpu or cuda, got {device!r}"
        )
    # Signals are only noted: inside its own calls, Ray turns any into a plain KeyboardInterrupt.
    with _joined(_named(address)) as ray, stop_when_ready() as signals:
        reserved = resources(ray.nodes(), device, threads)
        # Never "auto". A task with a GPU that torch cannot see must fail, not train on the CPU;
        # and one without may still see those of its node, which are other tasks'.
        arguments = "cuda" if reserved["num_gpus"] else "cpu", reserved["num_cpus"]
        # A worker that is used again keeps its GPU memory. The retries are counted here, since
        # Ray leaves the tasks that it kills for memory out of its own count.
        task = ray.remote(max_calls=1, max_retries=0, **reserved)(_run_on_worker)
        waiting = deque((trial, RETRIES) for trial in trials)
        running: dict[object, tuple[Trial, int]] = {}
        while (waiting or running) and not signals:
            while waiting and len(running) < _QUEUED:
                trial, retries = waiting.popleft()
                running[task.remote(folder.resolve(), trial, *arguments)] = trial, retries
            done, _ = ray.wait(list(running), timeout=1)
            for result in done:
                trial, retries = running.pop(result)
                try:
                    ray.get(result)
                except ray.exceptions.RayTaskError as error:
                    if isinstance(error.cause, UserError):
                        raise error.cause from None
                    record_failure(folder, trial, f"{type(error.cause).__name__}: {error.cause}")
                except ray.exceptions.RaySystemError as error:
                    raise UserError(
                        f"the Ray cluster failed ({error}); run this again to go on"
                    ) from error
                except ray.exceptions.RayError as error:  # its worker was lost
                    if retries:
                        waiting.appendleft((trial, retries - 1))
                    else:
                        lost = f"its Ray worker was lost on every attempt ({type(error).__name__})"
                        record_failure(folder, trial, lost)


def resources(nodes: Sequence[Json], device: str, threads: int | None) -> dict[str, int]:
    """Return what one trial reserves, given Ray's list of nodes. It runs a thread for each CPU.

    What the user asks for is reserved even if no node has it yet, since that is what makes an
    autoscaler start one. The default is torch's thread count here, or what the largest node has.
    """
    offers = [node["Resources"] for node in nodes if node["Alive"]]
    gpus = int(device == "cuda" or (device == "auto" and any(offer.get("GPU") for offer in offers)))
    suitable = [int(offer.get("CPU", 0)) for offer in offers if offer.get("GPU", 0) >= gpus]
    largest = max(suitable, default=0)
    cpus = threads or max(1, min(torch.get_num_threads(), largest))
    if cpus > largest:
        print(
            f"No node of the cluster has {count(cpus, 'CPU')}{' and a GPU' * gpus} yet, so the "
            "trials wait for one. If none will come, stop and change --threads or --device.",
            file=sys.stderr,
        )
    return {"num_cpus": cpus, "num_gpus": gpus}


def _named(address: str | None) -> str:
    """Return the cluster's address, from --address or the environment."""
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        raise UserError(
            "--executor ray joins a running cluster; name it with --address or RAY_ADDRESS, "
            f"as {_FORMS}"
        )
    if address != "auto":
        _host_and_port(address)
    elif os.environ.get("RAY_ADDRESS", "auto") not in ("auto", ""):
        return _named(None)  # Ray lets the variable overrule "auto", and it may say "local"
    return address


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.scheme in ("", "ray") and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UserError(
        f"{address!r} names no Ray cluster; expected {_FORMS}. "
        "To run on this machine alone, leave out --executor ray"
    )


@contextmanager
def _joined(address: str) -> Iterator[ModuleType]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError) as error:  # the second: its versions differ from ours
        raise UserError(f"could not join the Ray cluster at {address}: {error}") from error
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own handler in place of ours
    try:
        yield ray
    finally:
        ray.shutdown()  # also ends the tasks that are still running


def _run_on_worker(folder: Path, trial: Trial, device: str, threads: int) -> None:
    if not (folder / STUDY_FILE).is_file():
        raise UserError(
            f"the Ray node {socket.gethostname()} cannot see {folder}; "
            "give --out a folder that every node mounts at the same path"
        )
    try:
        run_trial(folder, trial, device=device, threads=threads)
    except KeyboardInterrupt:
        # SIGTERM, as when a node is preempted; the trial has saved. Ray would take the exception
        # for a cancellation, whereas a worker that is gone is retried.
        os._exit(1)
