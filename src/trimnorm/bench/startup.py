"""What a new process waits for at its first call."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from trimnorm.bench import timing
from trimnorm.bench.records import Row, Setup, Table

_FIRST_CALL = """
import sys, time, torch
x = torch.randn(32, 64, 14, 14, device=sys.argv[1], requires_grad=True)
started = time.perf_counter()
import trimnorm
trimnorm.FilteredBatchNorm2d(64, device=x.device)(x).sum().backward()
x.grad.sum().item()
print(time.perf_counter() - started)
"""
COLD_ROUNDS = 2


def first_call(setup: Setup) -> Iterator[Table]:
    def milliseconds(cache: str) -> float:
        command = [sys.executable, "-c", _FIRST_CALL, str(setup.device)]
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        return 1e3 * float(subprocess.check_output(command, env=environment))

    with tempfile.TemporaryDirectory() as folder:
        caches = [f"{folder}/{number}" for number in range(COLD_ROUNDS)]
        cold = [milliseconds(cache) for cache in caches]
        warm = [milliseconds(caches[0]) for _ in range(setup.rounds)]
    rows = [Row("cold cache", timing.spread(cold)), Row("warm cache", timing.spread(warm))]
    yield Table("Import, forward and backward in a new process", rows)
