"""Whether a backend works on this machine: small training steps, beside the reference's."""

import math
from threading import Thread

import torch
from torch import Tensor

from trimnorm.kernels import contract
from trimnorm.kernels.base import Backend
from trimnorm.kernels.contract import Coding, Inputs, Running, Saved, Settings
from trimnorm.kernels.reference import REFERENCE

# Triton holds the first of each pair in registers. It splits the second among programs, in several
# launches, and all but the first of those go past its dispatch.
SHAPES = {
    torch.contiguous_format: [(2, 3, 24, 24), (2, 3, 184, 184)],
    torch.channels_last: [(2, 16, 8, 8), (2, 16, 24, 24)],
}
_SETTINGS = Settings(4.0, 1e-5, 0.25, 2.0, 0.01, "relu")


def fault(
    backend: Backend, device: torch.device, dtype: torch.dtype, planar: bool = True, bits: int = 0
) -> str | None:
    """Return what is wrong and what to do about it, or None. This waits for the device.

    With `bits`, it checks the kernels that write and read codes of that width.
    """
    layout = torch.contiguous_format if planar else torch.channels_last
    # A new thread has none of the caller's modes: autocast, inference, dispatch, the compiler's.
    # Not from a pool, which refuses work once the main thread has ended.
    found: list[str | None] = ["its check failed, as printed above"]
    thread = Thread(target=lambda: found.append(_fault(backend, device, dtype, layout, bits)))
    thread.start()
    thread.join()
    return found[-1]


def _fault(
    backend: Backend,
    device: torch.device,
    dtype: torch.dtype,
    layout: torch.memory_format,
    bits: int = 0,
) -> str | None:
    # Of the largest result. Codes are off by up to a cell, and wrong ones by far more.
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-4) + (bits and 4 / 2**bits)
    for shape in SHAPES[layout]:
        random = torch.Generator().manual_seed(0)
        # Whole numbers, so that none lies within rounding of the threshold or of the ReLU's kink.
        # The device is named because `set_default_tensor_type` holds in every thread.
        x, grad = torch.randint(-8, 9, (2, *shape), generator=random, device="cpu").to(dtype)
        x[0, :, 0, :3] = 40
        x, grad = (each.contiguous(memory_format=layout) for each in (x, grad + x / 4))
        want = _step(REFERENCE, x, grad, 0)
        try:
            # A thread starts on the first GPU, and only the current one gets the direct launches.
            with torch.cuda.device(device if device.type == "cuda" else -1):
                got = _step(backend, x.to(device), grad.to(device), bits)
        except Exception as error:  # a compiler may raise anything
            while isinstance(error.__cause__, Exception):
                error = error.__cause__
            cause = " ".join(str(error).split())[:300]
            return (
                f"its kernels could not be built or run for {dtype} ({type(error).__name__}: "
                f"{cause}); most often the GPU is too old for this Triton, or Triton lacks a C "
                "compiler or Python's headers, on Debian `apt install gcc python3-dev`"
            )
        for name, expected in want.items():
            if not (got[name] - expected).abs().max() <= tolerance * expected.abs().max():
                return (
                    f"its {name} disagrees with the reference's; update torch and the GPU's "
                    "driver, and report this with the output of `trimnorm doctor`"
                )
    return None


def _step(backend: Backend, x: Tensor, grad: Tensor, bits: int) -> dict[str, Tensor]:
    count = x.shape[1]
    numbers = torch.linspace(1, 2, 4 * count, dtype=torch.float32, device=x.device)
    weight, bias, mean, var = numbers.view(4, -1)
    steps = x.new_zeros((), dtype=torch.int64)
    tally = x.new_zeros((contract.TALLY_ROWS, count), dtype=backend.stats_dtype(x.device))
    codes = backend.new_codes(x, Coding(bits, 1, 0.0, math.inf, 2.0), 0) if bits else None
    running = Running(mean, var, 0.5, steps)
    y, stats = backend.forward(Inputs(x, weight, bias), _SETTINGS, running, tally, codes)
    gradients = backend.backward(grad, Saved(x, weight, bias, None, stats, codes), _SETTINGS)
    rebuilt = y
    if codes is not None:
        rebuilt = torch.zeros_like(y)
        backend.rebuild(codes, rebuilt, _SETTINGS.activation)
    found = {
        "output": y,
        "rebuilt output": rebuilt,
        "input gradient": gradients.x,
        "weight gradient": gradients.weight,
        "bias gradient": gradients.bias,
        "running mean": mean,
        "running variance": var,
        "count of batches": steps,
        "share of dropped values": tally[contract.DROPPED],
    }
    return {name: value.cpu().float() for name, value in found.items() if value is not None}
