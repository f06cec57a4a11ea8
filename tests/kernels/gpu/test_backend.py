"""What the backend refuses, and the places where float32 and 32-bit arithmetic could slip."""

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

import trimnorm
from tests.kernels.gpu.paths import DEVICE
from trimnorm.errors import UserError
from trimnorm.kernels.contract import Inputs, Saved, Settings, Tensors
from trimnorm.kernels.gpu import backend
from trimnorm.kernels.gpu.entry import enter
from trimnorm.kernels.gpu.per_channel import Bounds, inward
from trimnorm.kernels.gpu.plan import Limits, plan_for
from trimnorm.kernels.gpu.tiles import locate, share_of


def test_float64_is_refused_by_name():
    layer = trimnorm.FilteredBatchNorm1d(3, device=DEVICE, dtype=torch.float64)
    with trimnorm.backend("triton"), pytest.raises(UserError, match=r"torch\.float64"):
        layer(torch.randn(20, 3, device=DEVICE, dtype=torch.float64))


def test_cpu_tensor_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.setattr(backend, "_INTERPRETED", False)
    with trimnorm.backend("triton"), pytest.raises(UserError, match="needs a CUDA tensor"):
        trimnorm.FilteredBatchNorm1d(3)(torch.randn(20, 3))


def test_entry_takes_the_records_in_their_order_and_every_setting_as_float64():
    types = enter.fn.__annotations__
    for fields in Tensors._fields, Settings._fields[:-1]:
        assert " ".join(fields) in " ".join(types)
    assert {types[name] for name in Settings._fields[:-1]} == {tl.float64}


@triton.jit
def _round_inward(bounds, out):
    place = bounds + tl.program_id(0) + tl.arange(0, 1)
    low, high = inward(Bounds(tl.load(place), tl.load(place + tl.num_programs(0))))
    tl.store(out + tl.program_id(0) + tl.arange(0, 1), low)
    tl.store(out + tl.program_id(0) + tl.arange(0, 1) + tl.num_programs(0), high)


def test_bounds_are_compared_exactly():
    """Bounds on a value, and one float64 step to either side of it, which float32 cannot see."""
    values = torch.tensor([-3e38, -1e4, -0.1, -1e-40, 0.0, 1e-40, 0.1, 1.0, 3e38])
    exact = values.double()
    edges = torch.cat([exact, exact.nextafter(exact - 1e300), exact.nextafter(exact + 1e300)])
    rounded = torch.empty(2, len(edges), device=DEVICE)
    _round_inward[len(edges),](edges.repeat(2).to(DEVICE), rounded)
    low, high = rounded.cpu()
    assert torch.equal(values[:, None] >= low, exact[:, None] >= edges)
    assert torch.equal(values[:, None] <= high, exact[:, None] <= edges)


def test_relu_passes_gradient_exactly_where_the_output_is_positive():
    """Each channel's bias puts one of its values within rounding of zero."""
    x = torch.randn(40, 64, device=DEVICE)
    weight = torch.randn(64, device=DEVICE)
    plain = Settings(4.0, 1e-5, 0.3, 1.7, 0.0, None)
    relu = plain._replace(activation="relu")
    bias = -backend.BACKEND.forward(Inputs(x, weight), plain, None, None)[0][0]
    y, stats = backend.BACKEND.forward(Inputs(x, weight, bias), relu, None, None)
    found = backend.BACKEND.backward(torch.ones_like(x), Saved(x, weight, bias, None, stats), relu)
    assert 0 < (y[0] > 0).sum() < 64
    assert found.bias.tolist() == (y > 0).sum(0).tolist()


@triton.jit(do_not_specialize=["count", "channels", "plane", "span"])
def _last_offset(out, count, channels, plane, span, TILE: tl.constexpr):
    own = share_of(count, channels, plane, span, TILE)
    offsets, owned = locate(own, own.stop - TILE.length, TILE.length, TILE)
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(out + place, tl.max(tl.where(owned, offsets, -1)))


@pytest.mark.parametrize(("rows", "channels", "plane"), [(5, 8, 2**27), (2**27 + 1, 50, 1)])
def test_offsets_past_two_to_the_31_do_not_wrap(rows, channels, plane):
    plan = plan_for(rows, channels, plane, 2, Limits(processors=1, most_tiles=2**30))
    out = torch.zeros(plan.blocks, plan.splits, dtype=torch.int64, device=DEVICE)
    _last_offset[plan.blocks, plan.splits](out, *plan.sizes, plan.tile)
    assert out.min() > 0
    assert out[-1, -1] == rows * channels * plane - 1 > 2**32
