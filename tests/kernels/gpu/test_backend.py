"""What the backend refuses, and the places where float32 and 32-bit arithmetic could slip."""

import pytest
import torch

pytest.importorskip("triton")

import triton.language as tl

import trimnorm
from tests.kernels.gpu.paths import DEVICE
from trimnorm.errors import UserError
from trimnorm.kernels.contract import Inputs, Saved, Settings
from trimnorm.kernels.gpu import backend
from trimnorm.kernels.gpu.entry import enter
from trimnorm.kernels.gpu.plan import Limits, plan_for
from trimnorm.kernels.gpu.tiles import kernel, locate, share_of


def test_float64_is_refused_by_name():
    layer = trimnorm.FilteredBatchNorm1d(3, device=DEVICE, dtype=torch.float64)
    with trimnorm.backend("triton"), pytest.raises(UserError, match=r"torch\.float64"):
        layer(torch.randn(20, 3, device=DEVICE, dtype=torch.float64))


def test_cpu_tensor_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.setattr(backend, "_INTERPRETED", False)
    with trimnorm.backend("triton"), pytest.raises(UserError, match="needs a CUDA tensor"):
        trimnorm.FilteredBatchNorm1d(3)(torch.randn(20, 3))


def test_kernels_take_every_setting_as_float64_in_the_records_order():
    taken = list(enter.fn.__annotations__.items())[1 : len(Settings._fields)]
    assert taken == [(name, tl.float64) for name in Settings._fields[:-1]]


def test_bounds_are_compared_exactly():
    """Bounds on a value, and one float64 step to either side of it, which float32 cannot see."""
    values = torch.tensor([-3e38, -1e4, -0.1, -1e-40, 0.0, 1e-40, 0.1, 1.0, 3e38])
    exact = values.double()
    edges = torch.cat([exact, exact.nextafter(exact - 1e300), exact.nextafter(exact + 1e300)])
    far = torch.full_like(edges, 1e300)
    bounds = torch.stack([torch.cat([edges, -far]), torch.cat([far, edges])])
    x = values[:, None].repeat(1, bounds.shape[1])
    counts = backend.BACKEND.kept_moments(x.to(DEVICE), bounds.to(DEVICE))[0]
    assert counts.tolist() == ((x >= bounds[0]) & (x <= bounds[1])).sum(0).tolist()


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


@kernel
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
