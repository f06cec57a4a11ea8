"""The packing kernels compile for a real GPU, to the kind of code that they were written to get."""

import json
import os
import subprocess
import sys

import pytest
import torch

triton = pytest.importorskip("triton")


def compile_all():
    """Print a record of each kernel, for sm_80. They run on meta tensors, and are not launched."""
    from triton.backends.compiler import GPUTarget

    from tests.kernels.gpu.offline import AbsentGpu, describe
    from trimnorm.kernels.packing import Codes, Mask, Positions, Window, forms, gpu

    triton.runtime.driver.set_active(AbsentGpu(GPUTarget("cuda", 80, 32)))
    launch = triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = launch(kernel, *arguments, warmup=True, **options)
        print(json.dumps(describe(compiled, triton.knobs.nvidia.cuobjdump.path)))

    triton.JITFunction.run, forms._kernels = compile_only, lambda x: gpu
    x = torch.empty(32, 64, 56, 56, device="meta")
    Codes(x, 8, 1).unpack()
    Codes(x.to(torch.bfloat16, memory_format=torch.channels_last), 4, 1).unpack()
    Mask(x).unpack()
    Positions(x.long(), Window((112, 112), (3, 3), (2, 2), (1, 1), (1, 1))).unpack()


@pytest.mark.slow
def test_kernels_compile_to_vector_accesses_without_spills(request):
    """In a new process, since this one may have chosen the interpreter for good."""
    done = subprocess.run(
        [sys.executable, "-c", "import tests.kernels.packing.test_compile as t; t.compile_all()"],
        cwd=request.config.rootpath,
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(kernels) == 8
    for kernel in kernels:
        access = "st.global.v" if kernel["kernel"].startswith("_unpack") else "ld.global.v"
        assert any(each.startswith(access) for each in kernel["memory"]), kernel
        assert kernel["spilled_bytes"] == kernel["float64"] == 0, kernel
