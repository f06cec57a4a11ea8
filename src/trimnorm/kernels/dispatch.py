"""Which backend serves a call."""

import importlib
import importlib.util
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from trimnorm.errors import UserError
from trimnorm.kernels.base import Backend
from trimnorm.kernels.reference import REFERENCE

# Numba and Triton are slow to import, so each backend's module loads on first use.
_MODULES = {"numba": "trimnorm.kernels.cpu.backend", "triton": "trimnorm.kernels.gpu.backend"}
_loaded: dict[str, Backend] = {"reference": REFERENCE}


class _Choice(threading.local):
    def __init__(self) -> None:
        self.forced: str | None = None


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force "reference", "numba" or "triton" in this thread; a call that it cannot serve raises.

    Backward uses the backend that forward used, inside the block or not.
    """
    if name != "reference" and name not in _MODULES:
        raise UserError(f'backend must be "reference", "numba" or "triton", got {name!r}')
    previous, choice.forced = choice.forced, name
    try:
        yield
    finally:
        choice.forced = previous


def choose(x: Tensor, forced: str | None) -> Backend:
    """The forced backend, or else the fastest that fits x."""
    name = forced or ("numba" if x.is_cpu else "triton" if x.is_cuda else "reference")
    chosen = _loaded.get(name) or _load(name)
    reason = f"{name} is not installed" if chosen is None else chosen.refusal(x)
    if reason is not None and forced:
        raise refused(forced, reason)
    # An empty batch leaves a kernel nothing to do.
    return REFERENCE if chosen is None or reason is not None or x.numel() == 0 else chosen


def refused(name: str, reason: str) -> UserError:
    return UserError(
        f"the {name} backend cannot serve this call: {reason}; "
        "leave the trimnorm.backend(...) block to get the fastest one that fits"
    )


def _load(name: str) -> Backend | None:
    if importlib.util.find_spec(name) is None:
        return None
    return _loaded.setdefault(name, importlib.import_module(_MODULES[name]).BACKEND)
