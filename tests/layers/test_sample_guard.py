import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import trimnorm
from trimnorm import SampleGuard
from trimnorm.errors import UserError
from trimnorm.layers import sample_guard, sample_scores

SHAPES = {"images": (3, 8, 8), "traces": (2, 50), "table": (12,), "numbers": ()}


@pytest.fixture(params=["branching", "as on a GPU"], autouse=True)
def _both_paths(request, monkeypatch):
    if request.param == "as on a GPU":
        for module in (sample_guard, sample_scores):
            monkeypatch.setattr(module, "can_branch_on", lambda x: False)


def trained(batches, **options):
    guard = SampleGuard(**options)
    for batch in batches:
        guard(batch)
    return guard


def warm(shape, **options):
    return trained(torch.randn(20, 64, *shape), **options)


def rows(flags):
    return flags.nonzero().flatten().tolist()


def formula(history, x, limit=6):
    """In float64, straight from the values."""
    is_table = x.dim() == 2
    history, x = (t.double().reshape(*t.shape[:2], -1).numpy() for t in (history, x))
    centre = np.quantile(history.mean(2), 0.5, 0, method="lower")[:, None]
    typical = np.quantile(np.sqrt(((history - centre) ** 2).mean((1, 2))), 0.5, method="lower")
    ordinary = np.quantile(np.sqrt(((history - centre) ** 2).mean(2)), 0.9, 0, method="lower")
    x = np.where(np.isfinite(x), x, centre)
    size = np.sqrt(((x - centre) ** 2).mean((1, 2), keepdims=True))
    wild = size > limit**2 * typical
    origin = centre if is_table else np.where(wild, x.mean(2, keepdims=True), centre)
    with np.errstate(all="ignore"):
        shrunk = (x - origin) * np.where(wild, 1.5, 2) * typical / size
    shrunk = centre + shrunk.clip(-limit * ordinary[:, None], limit * ordinary[:, None])
    beyond = np.sqrt(((x - centre) ** 2).mean(2, keepdims=True)) > ordinary[:, None]
    return torch.from_numpy(np.where((size > limit * typical) & beyond, shrunk, x))


@pytest.mark.parametrize("shape", list(SHAPES.values())[:3], ids=list(SHAPES)[:3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_output_is_the_formula_s(shape, dtype):
    history = 3 * torch.randn(512, *shape, dtype=dtype) + 5
    guard = trained(history.split(64)).eval()
    x = 3 * torch.randn(9, *shape, dtype=dtype) + 5
    x[1] *= 100
    x[2].view(-1)[0] = -9999
    x[3].view(-1)[1] = math.nan
    x[4] *= 1e30  # its squares overflow
    x[5] *= 10
    x[5].view(-1)[:2] = torch.tensor([math.inf, -math.inf])
    x[6] = math.nan
    y = guard(x)
    assert_close(y.double(), formula(history, x).view(x.shape), rtol=1e-5, atol=1e-5)
    assert rows(guard.flagged) == [1, 2, 3, 4, 5, 6]
    assert torch.equal(y[~guard.flagged], x[~guard.flagged])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_sound_values_keep_their_bits_dtype_and_layout(dtype, layout):
    guard = warm((3, 8, 8)).to(dtype)
    x = torch.randn(8, 3, 8, 8).to(dtype, memory_format=layout)
    x[0, 0, 0, 0], x[1, 1, 1, 1], x[2] = -0.0, math.nan, torch.finfo(dtype).max / 2
    x[2, :, ::2] *= -1
    before = x.clone()
    y = guard(x)
    assert (y.dtype, y.stride()) == (dtype, x.stride())
    assert rows(guard.flagged) == [1, 2]
    assert y[0, 0, 0, 0].signbit()
    assert (y != x).sum((1, 2, 3)).tolist() == [0, 1, 192, 0, 0, 0, 0, 0]
    assert y[2].float().abs().mean().item() == pytest.approx(1.5, rel=0.05)
    assert_close(x, before, rtol=0, atol=0, equal_nan=True)
    assert guard.typical.dtype == torch.float32


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_batch_of_one_is_guarded_once_there_is_history(shape):
    guard, loud = SampleGuard(), torch.full((1, *shape), 500.0)
    assert torch.equal(guard(loud), loud)
    assert guard(torch.full((1, *shape), math.nan)).isfinite().all()
    for sample in torch.randn(40, 1, *shape):
        guard(sample)
    assert guard(loud).abs().max() < 4
    assert guard.flagged.tolist() == [True]


def test_image_that_was_never_rescaled_comes_back_centred_with_its_nan_repaired():
    pixels = torch.rand(64, 1, 16, 16)
    x = (pixels - 0.5) / 0.29
    x[5] = 255 * pixels[5]
    x[5, 0, 0, 0] = math.nan
    guard = SampleGuard()
    y = guard(x)[5]
    assert y[0, 0, 0] == guard.centre
    assert y.mean().abs() < 0.05
    assert y.std().item() == pytest.approx(1.5 / 2, rel=0.1)  # its deviation was half its size


def test_first_batch_is_guarded_by_its_own_majority():
    x = 1e4 + torch.randn(64, 3, 20)
    x[3, 0, 0], x[9, 1, 2] = math.nan, -9999
    guard = SampleGuard()
    y = guard(x)
    assert rows(guard.flagged) == [3, 9]
    assert (y[3] != x[3]).sum() == 1
    assert (y - 1e4).abs().max() < 20


@pytest.mark.parametrize("size", [16, 4096])
def test_wholly_bad_batches_are_caught_and_teach_it_nothing(size):
    guard = warm((2, 10))
    for _ in range(6):
        assert guard(255 * torch.randn(size, 2, 10)).std() < 3
        assert guard.flagged.all()
    x = torch.randn(64, 2, 10)
    assert torch.equal(guard(x), x)
    assert guard.typical.item() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("bad", [slice(None, None, 4), slice(0, 64), slice(-64, None)])
def test_no_pattern_of_rows_fills_the_history(bad):
    x = torch.randn(256, 2, 10)
    x[bad] *= 100
    assert rows(trained([x]).flagged) == list(range(256))[bad]


def test_lasting_change_of_scale_becomes_the_usual_one():
    guard = warm((2, 10))
    for x in 50 * torch.randn(17, 64, 2, 10):
        guard(x)
    assert not guard.flagged.any()


def test_evaluation_guards_and_learns_nothing():
    guard = warm((2, 10)).eval()
    before = copy.deepcopy(guard.state_dict())
    for x in 50 * torch.randn(40, 64, 2, 10):
        guard(x)
    assert guard.flagged.all()
    assert_close(guard.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("blank", [0.0, -0.4242])
def test_blank_majority_does_not_wipe_out_the_rest(blank):
    x = torch.full((20, 64, 1, 30, 30), blank)
    x[:, :6] += torch.randn(20, 6, 1, 30, 30)
    guard = trained(x)
    assert trimnorm.status(guard).guards[0].flagged == 0
    x[0, 0] *= 100
    guard(x[0])
    assert rows(guard.flagged) == [0]


def test_fault_in_a_column_of_small_units_is_mended_there_alone():
    units, means = torch.tensor([3e4, 10, 0.01]), torch.tensor([5e4, 40, 0])
    guard = trained(torch.randn(20, 64, 3) * units + means)
    x = torch.randn(8, 3) * units + means
    x[2, 1], x[5, 2] = -9999, 3
    y = guard(x)
    assert (y != x).nonzero().tolist() == [[2, 1], [5, 2]]
    assert ((y - means).abs() < 4 * units).all()


@pytest.mark.parametrize(("share", "scale"), [(0.01, 100), (0.05, 10), (0.15, 255)])
def test_scaled_rows_are_mended_in_every_column_whatever_its_units(share, scale):
    units, means = torch.tensor([4000, 1.5, 0.5]), torch.tensor([4000, 60, 1])
    x = torch.randn(20, 64, 3) * units + means
    x[torch.rand(20, 64) < share] *= scale
    mended = trained(x).eval()(x.flatten(0, 1))
    assert ((mended - means).abs() < 12 * units).all()


@pytest.mark.parametrize("share", [0.002, 0.02, 0.2])
def test_rare_flags_and_a_skewed_column_are_no_faults(share):
    x = torch.randn(50, 64, 10)
    x[..., :4] = (torch.rand(50, 64, 4) < share).float()
    x[..., 4] = 0.01 * x[..., 4].exp()
    assert trimnorm.status(trained(x)).guards[0].flagged == 0


def test_column_that_is_mostly_missing_is_filled_with_its_median():
    x = 100 + torch.randn(10, 64, 2)
    x[..., 0][torch.rand(10, 64) < 0.8] = math.nan
    assert (trained(x)(x[0]) - 100).abs().max() < 5


@pytest.mark.parametrize("kind", [list, tuple])
def test_images_of_many_sizes_are_guarded_one_by_one(kind):
    guard = trained([torch.rand(3, 5 + step % 7, 9), torch.rand(3, 6, 4)] for step in range(20))
    images = kind([torch.rand(3, 8, 8), 255 * torch.rand(3, 5, 11), torch.rand(3, 7, 2)])
    images[2][0, 0, 0] = math.nan
    out = guard(images)
    assert type(out) is kind
    assert guard.flagged.tolist() == [False, True, True]
    assert torch.equal(out[0], images[0])
    assert [image.shape for image in out] == [image.shape for image in images]
    assert all(image.abs().max() < 3 for image in out)


def test_channels_may_come_last_in_sequences_of_any_length():
    guard = trained((torch.randn(32, length, 4) for length in (5, 9)), channel_dim=-1)
    x = torch.randn(3, 7, 4)
    x[1, 6, 3] = -9999
    y = guard(x)
    assert (y.shape, rows(guard.flagged)) == (x.shape, [1])
    assert y.abs().max() < 12


@pytest.mark.parametrize("x", [torch.tensor([[1, 50_000]] * 40), torch.zeros(0, 3), []])
def test_integers_and_empty_batches_pass(x):
    guard = SampleGuard()
    assert guard(x) is x
    assert guard.flagged.tolist() == [False] * len(x)


def test_gradient_passes_through_and_is_finite():
    guard = warm((12,)).eval()
    x = torch.randn(3, 12)
    x[1, 0], x[2] = math.nan, 100 * x[2]
    y = guard(x.requires_grad_())
    (grad,) = torch.autograd.grad(y.sum(), x)
    assert grad[:2].tolist() == [[1] * 12, [0] + [1] * 11]
    assert_close(grad[2], ((y - guard.centre) / (x - guard.centre))[2].detach())


def test_state_dict_resumes_a_fresh_guard_to_the_same_bits():
    guard, fresh = warm((2, 10)), SampleGuard()
    with torch.inference_mode():
        fresh.load_state_dict(guard.state_dict())
    for x in 10 * torch.randn(20, 64, 2, 10):
        assert torch.equal(fresh(x), guard(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        warm((3, 10)).load_state_dict(guard.state_dict())


def test_status_counts_what_was_caught_and_doubts_a_large_share():
    model = nn.Sequential(SampleGuard(), nn.BatchNorm1d(4))
    assert "only repairs NaN and inf" in str(trimnorm.status(model))
    x = torch.randn(200, 4, 9)
    x[0], x[1, 0, 0] = 100, math.inf
    model(x)
    assert str(trimnorm.status(model, reset=True)).splitlines()[-1] == (
        "SampleGuard '0' caught 2 of 200 samples (1.00%): 1 too large, 1 not finite."
    )
    x[:20] = 100
    model(x)
    (guard,) = trimnorm.status(model).guards
    assert (guard.samples, guard.too_large, guard.not_finite) == (200, 20, 0)
    assert "may be sound" in guard.note


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({"limit": 1}, None, "at least 2"),
        ({"limit": math.nan}, None, "at least 2"),
        ({"limit": "6"}, None, "must be a number"),
        ({"channels": 0}, None, "positive integer"),
        ({"channel_dim": 0}, None, "counts the samples"),
        ({"channel_dim": -2}, torch.ones(2, 3), "has 2 dimensions"),
        ({}, [torch.ones(3, 2, 2), torch.ones(3, 0, 2)], "none empty"),
        ({}, {"image": torch.ones(2, 3)}, "got dict"),
        ({"channels": 3}, torch.ones(2, 4), "expected 3 channels"),
        ({}, [torch.ones(3, 2, 2), torch.ones(1, 2, 2)], "expected 3 channels"),
        ({}, torch.ones(2, 3, device="meta"), "one device"),
    ],
)
def test_a_mistake_is_named(options, x, message):
    with pytest.raises(UserError, match=message):
        SampleGuard(**options)(x)
