"""Which backend serves a call."""

import importlib
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trimnorm.errors import UserError
from trimnorm.kernels import portable, selfcheck
from trimnorm.kernels.base import Backend
from trimnorm.kernels.reference import REFERENCE

VARIABLE = "TRIMNORM_BACKEND"
NAMES = ("numba", "triton", "torch", "reference")
# Numba and Triton are slow to import, so each backend's module loads on first use.
_MODULES = {"numba": "trimnorm.kernels.cpu.backend", "triton": "trimnorm.kernels.gpu.backend"}
_loaded: dict[str, Backend | str] = {"reference": REFERENCE}  # or why it did not load
_faults: dict[int, str | None] = {}  # of Triton's kernels, for each device that has been checked
_checking = threading.Lock()


class _Choice(threading.local):
    def __init__(self, forced: str | None) -> None:
        self.forced = forced


choice = _Choice(os.environ.get(VARIABLE) or None)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force "numba", "triton", "torch" (the portable one) or "reference" in this thread.

    A call that it cannot serve raises. Backward uses the backend that forward used, inside the
    block or not. Outside any block, the environment's TRIMNORM_BACKEND forces one.
    """
    _check_name("backend", name)
    previous, choice.forced = choice.forced, name
    try:
        yield
    finally:
        choice.forced = previous


def choose(x: Tensor, forced: str | None) -> Backend:
    """The forced backend, or else the fastest that fits x and works."""
    name = forced or fastest(x)
    if name == "torch":
        return portable.NARROW if avoids_float64(x, name) else portable.WIDE
    chosen = _loaded.get(name) or _load(name)
    if isinstance(chosen, str):
        reason: str | None = chosen
    elif (reason := chosen.refusal(x)) is None:
        if not x.numel():  # it leaves a kernel nothing to do
            return REFERENCE
        if forced or name != "triton" or _trusted(chosen, x):
            return chosen
    if forced:
        raise refused(forced, reason)
    return portable.WIDE


def fastest(x: Tensor) -> str:
    return "numba" if x.is_cpu else "triton" if x.is_cuda else "torch"


def avoids_float64(x: Tensor, forced: str | None) -> bool:
    """Whether the call's tables are float32. A compiler must know this before anything runs."""
    return (forced or fastest(x)) == "torch" and x.dtype != torch.float64


def table_dtype(x: Tensor, forced: str | None) -> torch.dtype:
    return torch.float32 if avoids_float64(x, forced) or x.is_mps else torch.float64


def obstacle(x: Tensor) -> str | None:
    """Why x does not get `fastest(x)`, if it does not."""
    if choose(x, None).name == (name := fastest(x)):
        return None
    found = _loaded[name]
    return found if isinstance(found, str) else found.refusal(x) or _faults.get(x.get_device())


def refused(name: str, reason: str | None) -> UserError:
    _check_name(VARIABLE, name)
    return UserError(
        f"the {name} backend cannot serve this call: {reason}; leave the trimnorm.backend(...) "
        f"block, or unset {VARIABLE}, to get the fastest one that fits"
    )


def _check_name(source: str, name: str) -> None:
    if name not in NAMES:
        raise UserError(f'{source} must be "numba", "triton", "torch" or "reference", got {name!r}')


def _load(name: str) -> Backend | str:
    _check_name(VARIABLE, name)  # any other source has been checked
    if importlib.util.find_spec(name) is None:
        return _loaded.setdefault(name, f"{name} is not installed")
    try:
        return _loaded.setdefault(name, importlib.import_module(_MODULES[name]).BACKEND)
    except Exception as error:  # as from a build for another NumPy or another torch
        fault = f"importing it failed ({type(error).__name__}: {error}); reinstall {name}"
        _loaded[name] = fault
        _warn(f"the {name} backend", fault)
        return fault


def _trusted(kernels: Backend, x: Tensor) -> bool:
    """Whether they pass the self-check on x's device, where it runs once."""
    index = x.get_device()
    if index not in _faults:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return False  # the check would wait for the device, which ends a capture
        with _checking:
            if index not in _faults:
                _faults[index] = selfcheck.fault(kernels, x.device, x.dtype, x.is_contiguous())
                if fault := _faults[index]:
                    _warn(f"the {kernels.name} backend on {x.device}", fault)
    return _faults[index] is None


def _warn(what: str, fault: str) -> None:
    warnings.warn(
        f"trimnorm cannot use {what}: {fault}. The slower torch backend takes its place; "
        f"{VARIABLE}=torch chooses that without this warning",
        stacklevel=2,
    )
