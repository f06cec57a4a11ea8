"""Run trials on a Ray cluster that the user names, one task for each.

A cluster is joined, never started: starting one makes Ray look up cloud metadata addresses.
Results travel through the study's folder, which every node must see at the same path.
"""

import importlib.util
import logging
import os
import signal
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trimnorm.errors import UserError
from trimnorm.study.store.folder import record_failure
from trimnorm.study.store.records import STUDY_FILE, Trial
from trimnorm.study.training.signals import stop_when_ready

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
    folder: Path, trials: Sequence[Trial], *, address: str | None, device: str, threads: int
) -> None:
    """Return once every trial has ended."""
    if device not in ("auto", "cpu", "cuda"):
        raise UserError(
            f"Ray picks each trial's GPU: --device must be auto, cpu or cuda, got {device!r}"
        )
    # Signals are only noted: inside its own calls, Ray turns any into a plain KeyboardInterrupt.
    with _joined(_named(address)) as ray, stop_when_ready() as signals:
        reserved = resources(ray.nodes(), device, threads)
        # A task that reserved no GPU may still see those of its node, which are other tasks'.
        device = device if reserved["num_gpus"] else "cpu"
        # A worker that is used again keeps its GPU memory. The retries are counted here, since
        # Ray leaves the tasks that it kills for memory out of its own count.
        task = ray.remote(max_calls=1, max_retries=0, **reserved)(_run_on_worker)
        waiting = deque((trial, RETRIES) for trial in trials)
        running: dict[Any, tuple[Trial, int]] = {}
        while (waiting or running) and not signals:
            while waiting and len(running) < _QUEUED:
                trial, retries = waiting.popleft()
                running[task.remote(folder.resolve(), trial, device, threads)] = trial, retries
            done, _ = ray.wait(list(running), timeout=1)
            for result in done:
                trial, retries = running.pop(result)
                loss = _collect(ray, result, folder, trial)
                if loss and retries:
                    waiting.appendleft((trial, retries - 1))
                elif loss:
                    message = f"its Ray worker was lost on every attempt ({loss})"
                    record_failure(folder, trial, message)


def resources(nodes: Sequence[dict[str, Any]], device: str, threads: int) -> dict[str, float]:
    """What one trial reserves, given Ray's list of nodes."""
    offers = [node["Resources"] for node in nodes if node["Alive"]]
    gpu = device == "cuda" or (device == "auto" and any(offer.get("GPU") for offer in offers))
    # A task that asks for more than any node has would wait for ever. The trial still runs with
    # all its threads, since its bits depend on their number.
    largest = max(
        (offer.get("CPU", 0) for offer in offers if offer.get("GPU", 0) >= gpu), default=0
    )
    return {"num_cpus": min(threads, largest or threads), "num_gpus": int(gpu)}


def _named(address: str | None) -> str:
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
def _joined(address: str) -> Iterator[Any]:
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


def _collect(ray: Any, result: Any, folder: Path, trial: Trial) -> str | None:
    """If the task's worker was lost, Ray's name for the cause."""
    try:
        ray.get(result)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        record_failure(folder, trial, f"{type(error.cause).__name__}: {error.cause}")
    except ray.exceptions.RaySystemError as error:
        raise UserError(f"the Ray cluster failed ({error}); run this again to go on") from error
    except ray.exceptions.RayError as error:
        return type(error).__name__
    return None


def _run_on_worker(folder: Path, trial: Trial, device: str, threads: int) -> None:
    if not (folder / STUDY_FILE).is_file():
        raise UserError(
            f"the Ray node {socket.gethostname()} cannot see {folder}; "
            "give --out a folder that every node mounts at the same path"
        )
    from trimnorm.study.training.trial import run_trial

    try:
        run_trial(folder, trial, device=device, threads=threads)
    except KeyboardInterrupt:
        # SIGTERM, as when a node is preempted; the trial has saved. Ray would take the exception
        # for a cancellation, whereas a worker that is gone is retried.
        os._exit(1)
