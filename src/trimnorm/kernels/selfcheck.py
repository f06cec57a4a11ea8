"""Whether a backend works on this machine: one small training step, beside the reference's."""

from threading import Thread

import torch
from torch import Tensor

from trimnorm.kernels import contract
from trimnorm.kernels.base import Backend
from trimnorm.kernels.contract import Inputs, Running, Saved, Settings
from trimnorm.kernels.reference import REFERENCE

# Just enough values for Triton to split them, in kernels that an ordinary network needs as well.
_SHAPES = {torch.contiguous_format: (2, 3, 72, 72), torch.channels_last: (2, 16, 24, 24)}
_SETTINGS = Settings(4.0, 1e-5, 0.25, 2.0, 0.0, "relu")


def fault(
    backend: Backend, device: torch.device, dtype: torch.dtype, planar: bool = True
) -> str | None:
    """What is wrong and what to do about it, if anything is. It waits for the device."""
    layout = torch.contiguous_format if planar else torch.channels_last
    # A new thread has none of the caller's modes: autocast, inference, dispatch, the compiler's.
    # Not from a pool, which refuses work once the main thread has ended.
    found: list[str | None] = ["its check failed, as printed above"]
    thread = Thread(target=lambda: found.append(_fault(backend, device, dtype, layout)))
    thread.start()
    thread.join()
    return found[-1]


def _fault(
    backend: Backend, device: torch.device, dtype: torch.dtype, layout: torch.memory_format
) -> str | None:
    random = torch.Generator().manual_seed(0)
    # Whole numbers, so that none lies within rounding of the threshold or of the ReLU's bend.
    # The device is named because `set_default_tensor_type` holds in every thread.
    x, grad = torch.randint(-8, 9, (2, *_SHAPES[layout]), generator=random, device="cpu").to(dtype)
    x[0, :, 0, :3] = 200
    x, grad = x.contiguous(memory_format=layout), grad.contiguous(memory_format=layout)
    want = _step(REFERENCE, x, grad)
    try:
        # A thread starts on the first GPU, and only the current one gets launches as training does.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            got = _step(backend, x.to(device), grad.to(device))
    except Exception as error:  # a compiler may raise anything
        while error.__cause__ is not None and isinstance(error.__cause__, Exception):
            error = error.__cause__
        cause = " ".join(str(error).split())[:300]
        return (
            f"its kernels could not be built or run ({type(error).__name__}: {cause}); most often "
            "Triton lacks a C compiler or Python's headers, on Debian `apt install gcc python3-dev`"
        )
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-4)
    for name, expected in want.items():
        if not (got[name] - expected).abs().max() <= tolerance * expected.abs().max():
            return (
                f"its {name} disagrees with the reference's; update torch and the GPU's driver, "
                "and report this with the output of `trimnorm doctor`"
            )
    return None


def _step(backend: Backend, x: Tensor, grad: Tensor) -> dict[str, Tensor]:
    count = x.shape[1]
    numbers = torch.linspace(1, 2, 4 * count, dtype=torch.float32, device=x.device)
    weight, bias, mean, var = numbers.view(4, -1)
    steps = x.new_zeros((), dtype=torch.int64)
    tally = x.new_zeros((contract.TALLY_ROWS, count), dtype=backend.stats_dtype(x.device))
    running = Running(mean, var, 0.5, steps)
    y, stats = backend.forward(Inputs(x, weight, bias), _SETTINGS, running, tally)
    gradients = backend.backward(grad, Saved(x, weight, bias, None, stats), _SETTINGS)
    found = {
        "output": y,
        "input gradient": gradients.x,
        "weight gradient": gradients.weight,
        "bias gradient": gradients.bias,
        "running mean": mean,
        "running variance": var,
        "count of batches": steps,
        "share of dropped values": tally[contract.DROPPED],
    }
    return {name: value.cpu().float() for name, value in found.items() if value is not None}
