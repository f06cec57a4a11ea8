"""Compiles what the backend would launch, for a GPU that need not be there.

`python -m tests.kernels.gpu.offline ARCH CASE...`, without TRITON_INTERPRET, prints a JSON record
of each kernel. The backend runs on meta tensors, and Triton specialises their arguments as it
would on a GPU; only the launch itself is left out.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from trimnorm.kernels.autograd import extra_for
from trimnorm.kernels.contract import TALLY_ROWS, Coding, Inputs, Running, Saved, Settings

PROCESSORS = {70: 80, 75: 40, 80: 108, 90: 132}  # V100, T4, A100, H100


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool = False
    activation: str | None = None
    residual: bool = False
    threshold: float = 4.0
    floor: float = 0.0
    parameters: torch.dtype | None = torch.float32  # None: no parameters, buffers or tally
    cumulative: bool = False
    bits: int = 0  # of codes
    vector: str = "v4.b32"  # how x should be loaded: 16 bytes at once, where shape and path allow


half, bfloat16, single, double = torch.float16, torch.bfloat16, torch.float32, torch.float64
CASES = {
    "held-planar": Case((32, 1024, 14, 14), half, False, "relu", True, vector="v2.b32"),
    "held-odd-planes": Case((32, 2048, 7, 7), single, floor=0.01, parameters=double, vector="b32"),
    "held-interleaved": Case((256, 1024), half, cumulative=True, parameters=bfloat16, vector="b32"),
    "whole-planar": Case((64, 1024, 28, 28), bfloat16, activation="silu", residual=True),
    "whole-interleaved": Case((32, 2048, 7, 7), half, True, "relu"),
    "split-planar": Case((32, 64, 112, 112), single, activation="relu"),
    "split-interleaved": Case((256, 64, 56, 56), half, True, "relu", residual=True),
    "floored": Case((32, 128, 28, 28), bfloat16, True, floor=0.01),
    "codes-8": Case((32, 64, 112, 112), single, activation="relu", floor=0.01, bits=8),
    "codes-4": Case((256, 64, 56, 56), half, True, "relu", floor=0.01, bits=4),
    "past-2**31": Case((1, 64, 2**26), half, threshold=torch.inf, parameters=None),
}


class AbsentGpu:
    """As much of Triton's driver as compiling needs."""

    def __init__(self, target):
        self.get_current_target = lambda: target
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def step(backend, case):
    layout = torch.channels_last if case.channels_last else torch.contiguous_format
    x = torch.empty(case.shape, dtype=case.dtype, device="meta", memory_format=layout)
    residual = x if case.residual else None
    settings = Settings(case.threshold, 1e-5, 0.0, 1.0, case.floor, case.activation)
    vector = running = tally = None
    if case.parameters is not None:
        vector = x.new_empty(case.shape[1], dtype=case.parameters)
        tally = x.new_empty((TALLY_ROWS, case.shape[1]), dtype=torch.float64)
        steps = x.new_empty((), dtype=torch.int64)
        running = Running(vector, vector, tally[0, 0] if case.cumulative else 0.1, steps)
    inputs = Inputs(x, vector, vector, residual)
    codes = (
        backend.new_codes(x, Coding(case.bits, 1, 0.0, torch.inf, 2.0), 0) if case.bits else None
    )
    y, stats = backend.forward(inputs, settings, running, tally, codes)
    saved = Saved(x, vector, vector, extra_for(y, residual, settings), stats, codes)
    backend.backward(x, saved, settings)
    if codes:
        backend.rebuild(codes, y, case.activation)


def describe(compiled, cuobjdump):
    ptx = compiled.asm["ptx"]
    beside = {"PATH": str(Path(cuobjdump).parent)}  # where it finds nvdisasm
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([cuobjdump, "-res-usage", binary], text=True)
        machine_code = subprocess.check_output(
            [cuobjdump, "-sass", binary], text=True, env=beside, stderr=subprocess.DEVNULL
        )
    return {
        "kernel": compiled.name,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),  # spills go to the stack
        "instructions": len(re.findall(r"^\s+[@a-z].*;", ptx, re.MULTILINE)),
        "float64": len(re.findall(r"\bD(?:ADD|MUL|FMA|SETP)\b|\.F64\b", machine_code)),
        "warps": compiled.metadata.num_warps,
        "memory": sorted(set(re.findall(r"\b(?:ld|st|atom|red)\.global[\w.]*", ptx))),
    }


def main(arch, names):
    import triton
    from triton.backends.compiler import GPUTarget

    from trimnorm.kernels.gpu.backend import Triton
    from trimnorm.kernels.gpu.plan import Limits

    triton.runtime.driver.set_active(AbsentGpu(GPUTarget("cuda", arch, 32)))
    launch, compiled = triton.JITFunction.run, []

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(launch(kernel, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    for name in names:
        compiled.clear()
        if name == "inspector":
            from trimnorm.inspection.measure.passes import gpu

            x = torch.empty(32, 64, 28 * 28, dtype=torch.float16, device="meta")
            gpu.measure_tails(x, (4.0, 2.0), 1e-5)
            gpu.count_bits(x)
        else:
            step(Triton(Limits(PROCESSORS.get(arch, 64))), CASES[name])
        for kernel, launches in Counter(compiled).items():
            record = describe(kernel, triton.knobs.nvidia.cuobjdump.path)
            print(json.dumps({"case": name, "launches": launches, **record}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or [*CASES, "inspector"])
