"""What this machine gives the layers: versions, and each device's backend, check and speed."""

import platform
import warnings
from collections.abc import Iterator
from importlib import metadata

import torch
from rich.console import Console

from trimnorm.bench import layers, peers, timing
from trimnorm.bench.cases import LAYOUTS, Case
from trimnorm.bench.records import Setup
from trimnorm.common.tables import print_line
from trimnorm.errors import UserError
from trimnorm.kernels import dispatch, selfcheck

_PACKAGES = "trimnorm", "torch", "triton", "numba", "numpy"
_SHAPE = 32, 64, 28, 28
_ROUNDS = 5


def run() -> None:
    """Print the report."""
    console = Console(highlight=False, markup=False)
    print_line(console, f"Python {platform.python_version()} on {platform.platform()}")
    print_line(console, ", ".join(f"{name} {_version(name)}" for name in _PACKAGES))
    for device, description in _devices():
        print_line(console, "")
        print_line(console, f"{device}: {description}")
        for line in _examine(device):
            print_line(console, f"  {line}")
    if not torch.cuda.is_available():
        built = torch.backends.cuda.is_built()
        print_line(console, "")
        print_line(console, f"cuda: {'torch sees no GPU' if built else 'this torch has no CUDA'}")


def _version(package: str) -> str:
    return next((each.version for each in metadata.distributions(name=package)), "not installed")


def _devices() -> Iterator[tuple[torch.device, str]]:
    instructions = torch.backends.cpu.get_cpu_capability()
    yield torch.device("cpu"), f"{instructions}, threads: {torch.get_num_threads()}"
    kind = torch.accelerator.current_accelerator(check_available=True)
    for index in range(torch.accelerator.device_count()) if kind else ():
        assert kind is not None
        description = "an accelerator"
        if kind.type == "cuda":
            gpu = torch.cuda.get_device_properties(index)
            description = f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"
        yield torch.device(kind.type, index), description


def _examine(device: torch.device) -> Iterator[str]:
    x, forced = torch.zeros(2, 1, device=device), dispatch.choice.forced
    try:
        with warnings.catch_warnings(action="ignore"):  # the next lines say the same
            backend = dispatch.choose(x, forced)
    except UserError as refusal:  # a forced backend may still serve the next device
        yield f"backend: none, {refusal}"
        return
    if forced:
        why = f"forced by {dispatch.VARIABLE}"
    elif obstacle := dispatch.obstacle(x):
        why = f"in place of {dispatch.fastest(x)}: {obstacle}"
    else:
        why = "the fastest for this device"
    yield f"backend: {backend.name}, {why}"
    if backend.name == "numba":
        from trimnorm.kernels.cpu import threads

        yield f"threading layer: {threads.layer()}; NUMBA_THREADING_LAYER chooses another"

    faults = (selfcheck.fault(backend, device, x.dtype, planar) for planar in (True, False))
    if fault := next(filter(None, faults), None):
        yield f"self-check: failed, {fault}"
        return
    yield f"self-check: {backend.name} agrees with the reference in both layouts"
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for layout in LAYOUTS:
            yield _timed(Case(layout, x.dtype), device)


def _timed(case: Case, device: torch.device) -> str:
    x = case.input(_SHAPE, device).requires_grad_()
    grad = torch.randn_like(x)
    runs = {
        name: layers.step(peers.build(name, case, _SHAPE, device), [x], grad)
        for name in (timing.OURS, peers.STOCK)
    }
    row = timing.row_of("", timing.interleaved(runs, Setup(device, _ROUNDS, _SHAPE[0])))
    assert row.ms is not None
    return (
        f"{case}, {'×'.join(map(str, _SHAPE))}, forward + backward: {row.ms.median:.2f} ms, "
        f"{row.ratios[peers.STOCK].median:.2f} of stock's time"
    )
