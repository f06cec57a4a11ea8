"""What a new process waits for at its first call."""

import subprocess
import sys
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


def first_call(setup: Setup) -> Iterator[Table]:
    command = [sys.executable, "-c", _FIRST_CALL, str(setup.device)]
    _, *warm = (1e3 * float(subprocess.check_output(command)) for _ in range(setup.rounds + 1))
    row = Row("import trimnorm, forward, backward", timing.spread(warm))
    yield Table("First call in a new process, with a warm cache", [row])
