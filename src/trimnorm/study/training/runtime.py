"""The process-wide settings that make a trial repeat bit for bit, and a record of the rest."""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

import torch

from trimnorm.common.replica import Replica
from trimnorm.common.state import seed_generators
from trimnorm.study.store.records import Json


@contextmanager
def repeatable(device: torch.device, *, threads: int | None, tf32: bool) -> Iterator[None]:
    """Deterministic algorithms on a fixed number of threads, and TF32 only when asked for."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    switches = [
        (torch.backends.cudnn, "benchmark", False),
        (torch.backends.cudnn, "allow_tf32", tf32),
        (torch.backends.cuda.matmul, "allow_tf32", tf32),
        # Deterministic mode would otherwise fill every new tensor, at a cost in each step.
        (torch.utils.deterministic, "fill_uninitialized_memory", False),
    ]
    switched = [(owner, name, getattr(owner, name)) for owner, name, _ in switches]
    old_threads = torch.get_num_threads()
    old_mode = torch.get_deterministic_debug_mode()
    try:
        for switch in switches:
            setattr(*switch)
        torch.set_num_threads(threads or old_threads)
        # An operation with no deterministic form is worth a warning, not a failed trial.
        torch.set_deterministic_debug_mode("warn")
        yield
    finally:
        torch.set_deterministic_debug_mode(old_mode)
        torch.set_num_threads(old_threads)
        for switch in switched:
            setattr(*switch)


def reseed(device: torch.device, *purpose: int | str) -> None:
    """Seed every global generator from a purpose, such as (seed, "step", 17).

    Each step seeds itself, so a checkpoint needs no generator's state, and nothing that one arm
    draws can shift what comes later.
    """
    seed = int.from_bytes(hashlib.sha256(repr(purpose).encode()).digest()[:4])
    seed_generators(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def describe_environment(replica: Replica) -> Json:
    on_gpu = replica.device.type == "cuda"
    return {
        **{name: version(name) for name in ("trimnorm", "torchvision", "numba")},
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cuda": torch.version.cuda if on_gpu else None,
        "device": torch.cuda.get_device_name(replica.device) if on_gpu else "cpu",
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "world_size": replica.world_size,
    }
