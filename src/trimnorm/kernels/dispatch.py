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
_faults: dict[tuple[int, torch.dtype, int], str | None] = {}  # by device, dtype and bits of codes
_warned: set[str] = set()
_STAND_IN = (
    "The norms run in plain torch operations, several times slower than the stock layers; "
    f"{VARIABLE}=torch chooses that without this warning"
)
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

    Args:
        name: The backend. "numba" serves the CPU and "triton" CUDA. "torch" is plain float32
            operations for any device, and "reference" the slow specification in float64.

    Returns:
        A context manager.

    Examples:
        >>> layer = trimnorm.FilteredBatchNorm1d(3)
        >>> with trimnorm.backend("reference"):
        ...     y = layer(torch.randn(40, 3))
        >>> trimnorm.status(layer)[0].backend
        'reference'
    """
    _check_name("backend", name)
    previous, choice.forced = choice.forced, name
    try:
        yield
    finally:
        choice.forced = previous


def choose(x: Tensor, forced: str | None) -> Backend:
    """Return the forced backend, or else the fastest that fits x and works.

    The first time that the portable backend stands in for a faster one, a warning says why.
    """
    name = forced or fastest(x)
    if name == "torch":
        if not (forced or x.is_meta):
            _warn_once(f"trimnorm has no kernels for {x.device.type}")
        return portable.NARROW if avoids_float64(x, name) else portable.WIDE
    chosen = _loaded.get(name) or _load(name)
    if isinstance(chosen, str):
        reason: str | None = chosen
    elif (reason := chosen.refusal(x)) is None:
        if not x.numel():  # it leaves a kernel nothing to do
            return REFERENCE
        if forced or name != "triton" or (reason := _fault(chosen, x, 0)) is None:
            return chosen
    if forced:
        raise refused(forced, reason)
    _warn_once(f"trimnorm cannot use the {name} backend on {x.device}: {reason}")
    return portable.WIDE


def writes_codes(kernels: Backend, x: Tensor, bits: int) -> bool:
    """Whether the chosen backend can save x as codes. Triton's for that have their own check."""
    if kernels.name == "triton" and not choice.forced and (reason := _fault(kernels, x, bits)):
        _warn_once(
            f"trimnorm.compress cannot use the triton backend's codes on {x.device}: {reason}",
            "The filtered norms save their inputs in full",
        )
        return False
    return kernels.writes_codes and x.dtype is not torch.float64


def fastest(x: Tensor) -> str:
    return "numba" if x.is_cpu else "triton" if x.is_cuda else "torch"


def avoids_float64(x: Tensor, forced: str | None) -> bool:
    """Whether the call's tables are float32. A compiler must know this before anything runs."""
    return (forced or fastest(x)) == "torch" and x.dtype != torch.float64


def table_dtype(x: Tensor, forced: str | None) -> torch.dtype:
    return torch.float32 if avoids_float64(x, forced) or x.is_mps else torch.float64


def obstacle(x: Tensor) -> str | None:
    """Why x does not get `fastest(x)`, if it does not."""
    if (name := fastest(x)) == "torch":
        return None
    found = _loaded.get(name) or _load(name)
    if isinstance(found, str):
        return found
    return found.refusal(x) or (_fault(found, x, 0) if name == "triton" else None)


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
        return _loaded.setdefault(name, fault)


def _fault(kernels: Backend, x: Tensor, bits: int) -> str | None:
    """What the self-check finds on x's device. An older GPU may lack one dtype and not another."""
    key = x.get_device(), x.dtype, bits
    if key not in _faults:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            # The check would wait for the device, which ends a capture.
            return "its self-check cannot run during a CUDA graph's capture; run one step first"
        with _checking:
            if key not in _faults:
                _faults[key] = selfcheck.fault(kernels, x.device, x.dtype, x.is_contiguous(), bits)
    return _faults[key]


def _warn_once(problem: str, outcome: str = _STAND_IN) -> None:
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"{problem}. {outcome}", stacklevel=3)
