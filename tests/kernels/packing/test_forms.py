"""The packed forms on every backend, against their definitions."""

import math

import pytest
import torch
import torch.nn.functional as F

import trimnorm
from tests.kernels.harness import channels_last
from trimnorm.kernels.packing import Codes, Mask, Positions, Window, forms, portable

LAYOUTS = pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
BITS = pytest.mark.parametrize("bits", [8, 4])


@pytest.fixture(autouse=True)
def _backend(on):
    if on.backend == "reference":
        pytest.skip("it packs with the portable backend")
    with trimnorm.backend(on.backend), torch.device(on.device):
        yield


def round_trip(x, bits):
    return Codes(x, bits, 1).unpack().as_strided(x.shape, x.stride())


def assert_within_half_a_step(found, x, bits):
    """Of each channel's range, which no block's exceeds; plus the rounding of the result."""
    rounding = torch.finfo(x.dtype).eps * x.double().abs()
    found, x = found.double(), x.double()
    others = [dim for dim in range(x.dim()) if dim != 1]
    step = (x.amax(others, keepdim=True) - x.amin(others, keepdim=True)) / (2**bits - 2)
    assert ((found - x).abs() <= 0.51 * step + rounding).all()
    assert torch.equal(found > 0, x > 0)


@BITS
@LAYOUTS
@pytest.mark.parametrize(
    "shape", [(2, 3, 7, 7), (2, 5, 601), (300, 17), (4, 4, 12, 12), (3, 290, 2), (2, 1, 40), (1, 9)]
)
def test_values_come_back_within_half_a_step_of_their_own_channel(shape, layout, bits):
    scales = torch.logspace(-3, 3, shape[1]).view(-1, *[1] * (len(shape) - 2))
    x = layout(torch.randn(shape) * scales)
    assert_within_half_a_step(round_trip(x, bits), x, bits)


@LAYOUTS
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float16, 4), (torch.bfloat16, 8)])
def test_half_precision(dtype, bits, layout):
    x = layout(torch.randn(3, 19, 37).to(dtype))
    assert_within_half_a_step(round_trip(x, bits), x, bits)


@BITS
@LAYOUTS
def test_hard_channels(layout, bits):
    x = torch.randn(2, 8, 300)
    x[:, 0] = 1e4 + 1e-2 * x[:, 0]
    x[:, 1] = -1e4 + 1e-2 * x[:, 1]
    x[:, 2] = x[:, 2].clamp(-3, 3) * 1e38
    x[:, 3] *= 1e-30
    x[:, 4], x[:, 5], x[:, 6] = 0, 0.3, x[:, 6].relu()
    x[:, 7] *= torch.logspace(-8, 0, 300)
    x = layout(x)
    found = round_trip(x, bits)
    assert_within_half_a_step(found, x, bits)
    assert torch.equal(found[:, 4:6], x[:, 4:6])
    assert torch.equal(found[:, 6] == 0, x[:, 6] == 0)


@BITS
@LAYOUTS
def test_inf_and_nan_come_back_as_nan_and_spare_their_neighbours(layout, bits):
    x = layout(torch.randn(2, 4, 100))
    x[0, 0, 5], x[1, 1, 99], x[0, 2, 0], x[:, 3] = math.inf, -math.inf, math.nan, math.nan
    found = round_trip(x, bits)
    assert torch.equal(found.isnan(), ~x.isfinite())
    assert_within_half_a_step(found.nan_to_num(0), x.nan_to_num(0, 0, 0), bits)


@LAYOUTS
def test_wild_value_spoils_only_its_own_block(layout):
    x = layout(torch.randn(1, 32, 1024))
    x[0, 0, 0] = 1e6
    assert (round_trip(x, 8) - x)[..., 256:].abs().max() < 0.02


@BITS
@LAYOUTS
def test_ranges_add_a_thirty_second_of_a_byte_to_each_value(layout, bits):
    x = layout(torch.randn(2, 32, 512))
    assert Codes(x, bits, 1).nbytes == x.numel() * (bits / 8 + 1 / 32)


@LAYOUTS
def test_threads_and_chunks_change_no_bit(on, layout, monkeypatch):
    if on.backend == "triton":
        pytest.skip("it has neither")
    x = layout(torch.randn(5, 24, 555))
    whole, threads = round_trip(x, 4), torch.get_num_threads()
    monkeypatch.setattr(portable, "_CHUNK", 1024)
    torch.set_num_threads(3)
    try:
        assert torch.equal(round_trip(x, 4), whole)
        assert torch.equal(Mask(x).unpack().as_strided(x.shape, x.stride()), (x > 0).float())
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [5, 16, 4099])
def test_mask_is_hardtanhs(dtype, count):
    x = (4 * torch.randn(count)).round().to(dtype)
    x[:3] = torch.tensor([6, math.inf, math.nan])
    expected = torch.where((x <= 0) | (x >= 6), -2, 3).to(dtype)
    assert torch.equal(Mask(x, 0.0, 6.0).unpack(-2.0, 3.0), expected)
    assert torch.equal(Mask(x).unpack().bool(), ~(x <= 0))


def test_bools_take_a_bit_each():
    x = torch.rand(4101) < 0.3
    mask = Mask(x)
    assert torch.equal(mask.unpack(), x)
    assert mask.nbytes == 514


@LAYOUTS
@pytest.mark.parametrize(
    "window",
    [
        Window((50,), (3,), (2,), (1,), (2,)),
        Window((13, 18), (3, 2), (2, 1), (1, 0), (1, 3)),
        Window((9, 2), (5, 5), (1, 1), (2, 2), (1, 1)),  # wider than its input
        Window((20, 20), (16, 16), (3, 3), (0, 0), (1, 1)),
        Window((5, 6, 7), (2, 3, 2), (2, 2, 2), (0, 1, 1), (1, 1, 1)),
    ],
)
def test_pooling_positions_lose_nothing(window, layout):
    pool = [F.max_pool1d, F.max_pool2d, F.max_pool3d][len(window.stride) - 1]
    x = torch.randn(2, 3, *window.input_size)
    indices = layout(pool(x, *window[1:], ceil_mode=True, return_indices=True)[1])
    positions = Positions(indices, window)
    assert torch.equal(positions.unpack().as_strided(indices.shape, indices.stride()), indices)
    assert positions.nbytes == indices.numel()


def test_first_use_check_passes_tritons_kernels_and_catches_a_broken_one(on, monkeypatch):
    if on.backend != "triton":
        pytest.skip("only Triton's kernels are checked")
    check, device = forms.triton_agrees.__wrapped__, torch.device(on.device)
    assert check(device)
    monkeypatch.setattr("trimnorm.kernels.packing.gpu.unpack_codes", lambda out, *_: out.zero_())
    with pytest.warns(UserWarning, match="results are wrong"):
        assert not check(device)
