"""Every kernel compiles for real GPUs, to the kind of code that it was written to get."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from tests.kernels.gpu.offline import CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[80, 90], ids="sm_{}".format)
def launches(request):
    """In a new process, since this one may have chosen the interpreter for good."""
    command = [sys.executable, "-m", "tests.kernels.gpu.offline", str(request.param)]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


# One test, so that parallel workers do not each compile everything.
def test_kernels_compile_to_vector_loads_without_spills_or_atomics(launches):
    *launches, tails, bits = launches
    assert (tails["kernel"], bits["kernel"]) == ("_tails", "_bits")
    assert tails["spilled_bytes"] == bits["spilled_bytes"] == 0
    assert [(each["case"], each["kernel"]) for each in launches] == [
        (name, kernel)
        for name, case in CASES.items()
        for kernel in ["forward_kernel", "backward_kernel"] + ["rebuild_kernel"] * bool(case.bits)
    ]
    for launch in launches:
        memory = launch["memory"]
        assert launch["spilled_bytes"] == 0, launch
        assert not any(op.startswith(("atom", "red")) for op in memory), launch
        # A layout gone wrong has each thread handle a whole tile, in thousands of instructions.
        assert launch["instructions"] < 5000, launch
        vector = CASES[launch["case"]].vector
        assert f"st.global.{vector}" in memory, launch
        assert f"ld.global.{vector}" in memory or launch["kernel"] == "rebuild_kernel", launch
