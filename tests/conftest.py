import gc
import os
from contextlib import suppress

import pytest
import torch
from filelock import FileLock, Timeout
from hypothesis import HealthCheck, settings

import trimnorm
from tests.kernels.gpu import interpreter
from tests.kernels.harness import Harness

interpreter.use_unless_there_is_a_gpu()
# Inductor would otherwise compile a test program for each instruction set that the CPU has.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector the millions of objects that importing the libraries makes."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(700, 10, 100)  # full collections a tenth as often
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Slow files first, so that parallel workers end together."""
    yield
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True, scope="session")
def _share_out_compiling(tmp_path_factory):
    """Parallel workers compile each Numba kernel once between them, and load the others'."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return
    x = torch.randn(32, 2)
    jobs = [
        lambda dtype=dtype: Harness("numba", "cpu").run(x.to(dtype))
        for dtype in Harness("numba", "cpu").dtypes
    ]
    jobs.append(lambda: trimnorm.inspect(torch.nn.BatchNorm1d(2), [x]))
    for wait in False, True:  # first those that no other worker has
        for number, job in enumerate(jobs):
            lock = FileLock(tmp_path_factory.getbasetemp().parent / f"compiling-{number}")
            with suppress(Timeout), lock.acquire(blocking=wait):
                job()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


_GPU = torch.cuda.is_available()
_TRITON = pytest.param(("triton", "cuda" if _GPU else "cpu"), marks=pytest.mark.slow)
_PLACES = [("reference", "cpu"), ("torch", "cpu"), ("numba", "cpu"), _TRITON]
_ON_GPU = [("reference", "cuda"), ("torch", "cuda")]


@pytest.fixture(params=_PLACES + _ON_GPU * _GPU, ids="-".join, scope="session")
def on(request):
    """Each backend in turn: Triton on the GPU if there is one, else in its interpreter."""
    return Harness(*request.param)
