"""What the portable backend promises beyond the shared suite."""

import copy

import pytest
import torch

import trimnorm
from tests.kernels import oracle
from tests.kernels.harness import DENSE, Harness, Recorder, assert_close, with_tails
from trimnorm.common.memory import peak_bytes
from trimnorm.kernels import dispatch, portable, route

SHAPE = 5, 3, 7, 9


@pytest.fixture(params=[portable.NARROW, portable.WIDE], ids=["narrow", "standing-in"])
def tables(request, monkeypatch):
    monkeypatch.setattr(dispatch, "choose", lambda x, forced: request.param)
    return Harness("torch", "cpu")


@pytest.fixture(params=[100, 400], ids=["parts-of-planes", "whole-rows"])
def in_pieces(request, tables, monkeypatch):
    monkeypatch.setattr(portable, "CPU_PIECE", request.param // torch.get_num_threads())
    return tables


@pytest.mark.parametrize("layout", DENSE)
def test_pieces_add_up_to_the_formula(in_pieces, layout):
    x, residual = with_tails(*SHAPE) + 3, torch.randn(SHAPE)
    in_pieces.check(x.half(), residual=residual.half(), layout=layout, activation="relu")
    in_pieces.check(x, layout=layout, activation="silu", threshold=2.0, variance_floor=0.7)
    in_pieces.check(1e4 + 0.01 * x, layout=layout, threshold=2.0, variance_floor=0.7)


@pytest.mark.parametrize("layout", DENSE)
def test_extreme_values_cost_the_others_no_precision(in_pieces, layout):
    x = torch.randn(SHAPE)
    x[:, 0], x[:, 2] = 1e4 + 0.01 * x[:, 0], 1e18
    x[0, 0, 0, 0] = 1e8
    x[-1, 1, -1, -1] = -1e30  # its square overflows float32
    got = in_pieces.run(x, layout=layout, variance_floor=0.0)  # the floor would hide an error
    assert_close(got.y, oracle.formula(x, variance_floor=0.0).y, 2e-5)


@pytest.mark.parametrize("as_operator", [False, True])
@pytest.mark.parametrize("rows", [0, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_input_meets_no_float64_and_no_wait(dtype, rows, as_operator, monkeypatch):
    monkeypatch.setattr(route, "_needs_operator", lambda *tensors: as_operator)
    layer = trimnorm.FilteredBatchNorm2d(3, momentum=None, variance_floor=0.1, activation="silu")
    x = with_tails(rows, 3, 4, 4).to(dtype).requires_grad_()
    with trimnorm.backend("torch"), Recorder() as seen:
        layer(x, residual=x).sum().backward()
    assert torch.float32 in seen.dtypes
    assert torch.float64 not in seen.dtypes
    assert not set(seen.operations) & {"aten::_local_scalar_dense", "aten::nonzero"}


def test_tally_carries_on_across_backends():
    layer = trimnorm.FilteredBatchNorm1d(3)
    for name in "numba", "torch", "numba":
        with trimnorm.backend(name):
            layer(torch.randn(40, 3))
    assert layer._tally.read().steps == 3


def test_compiled_layer_equals_the_eager_one():
    x, layer = with_tails(*SHAPE), trimnorm.FilteredBatchNorm2d(3)
    compiled = copy.deepcopy(layer)
    compiled.compile(fullgraph=True, backend="aot_eager")
    want, got = (Harness("torch", "cpu").run(x, x.cos(), layer=each) for each in (layer, compiled))
    torch.testing.assert_close(
        (got.y, got.grads, compiled.state_dict()), (want.y, want.grads, layer.state_dict())
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_peak_memory_is_under_four_times_the_input(dtype, monkeypatch):
    monkeypatch.setattr(portable, "CPU_PIECE", 2**15 // torch.get_num_threads())
    x = torch.randn(32, 16, 32, 32).to(dtype).requires_grad_()
    layer = trimnorm.FilteredBatchNorm2d(16, activation="relu")
    with trimnorm.backend("torch"):
        peak = peak_bytes(lambda: torch.autograd.grad(layer(x), x, x.detach()), x.device)
    assert 2 * x.nbytes <= peak < 4 * x.nbytes
