import os
import subprocess
import sys

import pytest
import torch

import trimnorm
from trimnorm.kernels.cpu.backend import BACKEND as NUMBA


def test_numba_is_the_default_on_the_cpu():
    layer = trimnorm.FilteredBatchNorm1d(3)
    layer(torch.randn(40, 3))
    assert trimnorm.status(layer)[0].backend == "numba"


def test_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'cudnn'"), trimnorm.backend("cudnn"):
        pass


@pytest.mark.parametrize(
    ("name", "place"), [("triton", {"dtype": torch.float64}), ("numba", {"device": "meta"})]
)
def test_forced_backend_that_cannot_serve_raises(name, place):
    layer = trimnorm.FilteredBatchNorm1d(3, **place)
    with trimnorm.backend(name), pytest.raises(ValueError, match=f"{name} backend cannot serve"):
        layer(torch.randn(40, 3, **place))
    assert layer.weight.is_meta or layer.num_batches_tracked == 0


def test_forced_kernel_raises_under_torch_func():
    layer = trimnorm.FilteredBatchNorm1d(3, track_running_stats=False)
    with trimnorm.backend("numba"), pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.vmap(layer)(torch.randn(2, 40, 3))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("first", "then"), [("numba", "reference"), ("reference", "numba")])
def test_backward_uses_the_backend_of_forward(first, then, compiled, monkeypatch):
    calls, real = [], NUMBA.backward
    monkeypatch.setattr(NUMBA, "backward", lambda *args: calls.append(1) or real(*args))
    layer = trimnorm.FilteredBatchNorm1d(3)
    if compiled:
        layer.compile(fullgraph=True, backend="aot_eager")
    with trimnorm.backend(then):
        with trimnorm.backend(first):
            y = layer(torch.randn(40, 3))
        y.sum().backward()
    assert len(calls) == (first == "numba")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "printed"), [("torch", "torch numba"), ("cudnn", "TRIMNORM_BACKEND must be")]
)
def test_environment_forces_a_backend_outside_any_block(value, printed):
    code = """
import torch, trimnorm
def served():
    layer = trimnorm.FilteredBatchNorm1d(3)
    layer(torch.randn(40, 3))
    return trimnorm.status(layer)[0].backend
outside = served()
with trimnorm.backend("numba"):
    print(outside, served())
"""
    environment = {**os.environ, "TRIMNORM_BACKEND": value}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert printed in done.stdout + done.stderr


def test_call_that_fails_is_not_counted(monkeypatch):
    monkeypatch.setattr(NUMBA, "forward", lambda *arguments: 1 / 0)
    layer = trimnorm.FilteredBatchNorm1d(3)
    with pytest.raises(ZeroDivisionError):
        layer(torch.randn(40, 3))
    assert layer.num_batches_tracked == 0


def test_import_loads_nothing_heavy():
    heavy = "numba triton pydantic scipy matplotlib torchvision jinja2 typer PIL torch._dynamo"
    code = f"import sys, trimnorm; print(*set({heavy.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
