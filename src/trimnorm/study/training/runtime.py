"""The process-wide settings that make a trial repeat bit for bit, and a record of the rest."""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import torch

from trimnorm.common.replica import Replica
from trimnorm.common.state import seed_generators
from trimnorm.study.schema import Json

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def repeatable(device: torch.device, *, threads: int | None, tf32: bool) -> Iterator[None]:
    """Use deterministic algorithms on a fixed number of threads, and TF32 only when asked for.

    Whatever a calling program has set is put aside, and is back afterwards.
    """
    with ExitStack() as undo:
        if _CUBLAS not in os.environ:
            os.environ[_CUBLAS] = ":4096:8"
            undo.callback(os.environ.pop, _CUBLAS, None)
        if device.type == "cuda" and device.index is not None:
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            torch.cuda.set_device(device)
        _set_tf32(undo, tf32)
        _switch(undo, torch.backends.cudnn, "benchmark", False)
        # Deterministic mode would otherwise fill every new tensor, at a cost in each step.
        _switch(undo, torch.utils.deterministic, "fill_uninitialized_memory", False)
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or torch.get_num_threads())
        # An operation with no deterministic form is worth a warning, not a failed trial.
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("warn")
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        with torch.inference_mode(False), torch.enable_grad():
            yield


def _set_tf32(undo: ExitStack, allowed: bool) -> None:
    """Set torch's older and newer switches: it refuses to read the older once the two disagree."""
    backends: Any = torch.backends
    _switch(undo, backends, "fp32_precision", "none")
    newer = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.cudnn.rnn,
        backends.mkldnn.matmul,
    )
    for owner in newer:
        undo.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
    products, convolutions = "highest", True  # their defaults
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    undo.callback(torch.set_float32_matmul_precision, products)
    undo.callback(setattr, backends.cudnn, "allow_tf32", convolutions)
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = allowed


def _switch(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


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
    """Return the versions and the hardware that a trial's bits depend on."""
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
