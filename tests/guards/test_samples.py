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
from trimnorm.guards import repair, samples, scoring

SHAPES = {"images": (3, 8, 8), "traces": (2, 50), "table": (12,), "numbers": ()}


def as_on_a_gpu(monkeypatch):
    for module in (repair, samples, scoring):
        monkeypatch.setattr(module, "can_branch_on", lambda x: False)


@pytest.fixture(params=["branching", "as on a GPU"], autouse=True)
def _both_paths(request, monkeypatch):
    if request.param == "as on a GPU":
        as_on_a_gpu(monkeypatch)


def trained(batches, **options):
    guard = SampleGuard(**options)
    for batch in batches:
        guard(batch)
    return guard


def warm(shape, **options):
    return trained(torch.randn(20, 64, *shape), **options)


def rows(flags):
    return flags.nonzero().flatten().tolist()


def formula(history, x):
    """The manual's method in float64, for samples whose faults are beyond doubt."""
    is_table = x.dim() == 2
    history, x = (t.double().reshape(*t.shape[:2], -1).numpy() for t in (history, x))
    centre = np.quantile(history.mean(2), 0.5, 0, method="lower")[:, None]
    deviations = np.sqrt(((history - centre) ** 2).mean(2))
    deviations[deviations == 0] = np.nan
    scale = np.nanquantile(deviations, 0.75 if is_table else 0.5, 0, method="lower")[:, None]
    finite = np.isfinite(x)
    x = np.where(finite, x, centre)
    count = finite.sum(2, keepdims=True).clip(1)
    distance = np.sqrt(((x - centre) ** 2).sum(2, keepdims=True) / count) / scale
    rms = np.sqrt((distance**2).mean(1, keepdims=True))
    whole = (np.median(distance, 1, keepdims=True) if is_table else rms) > 6
    outside = distance > np.where(whole, 1 if is_table else 2, 100)
    with np.errstate(all="ignore"):
        if is_table:
            shrunk = centre + (x - centre) / distance * np.where(whole, 1, 2)
        else:
            size = np.where(whole, rms, distance)
            origin = np.where(size > 36, (x * finite).sum(2, keepdims=True) / count, centre)
            factor = np.where(size > 36, 1.5, 2) / size
            shrunk = centre + ((x - origin) * factor).clip(-6 * scale, 6 * scale)
    return torch.from_numpy(np.where(outside & finite, shrunk, x))


@pytest.mark.parametrize("shape", [(5, 8, 8), (6, 50), (12,)], ids=["images", "traces", "table"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_output_is_the_formula_s(shape, dtype):
    history = 3 * torch.randn(512, *shape, dtype=dtype) + 5
    guard = SampleGuard().eval()
    guard.teach(history.split(64))
    x = 3 * torch.randn(9, *shape, dtype=dtype) + 5
    x[1] *= 100
    x[2].view(-1)[0] = -9999
    x[3].view(-1)[1] = math.nan
    x[4] *= 1e12
    x[5] *= 15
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
    assert y[2].abs().max() < 2
    assert_close(x, before, rtol=0, atol=0, equal_nan=True)
    assert guard.running_channels.dtype == torch.float64


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_table_kernel_agrees_with_plain_torch(dtype, monkeypatch):
    x = torch.randn(4000, 9).exp() * torch.logspace(-2, 1, 9) * (torch.rand(4000, 9) < 0.8)
    guard = trained(x.split(100)).eval()
    x[:2000] *= (3 * torch.rand(2000, 1)).exp()
    for fault in math.nan, -math.inf, -9999, torch.finfo(dtype).max:
        x[torch.rand_like(x) < 0.01] = min(fault, 1e38)
    x, twin = x.to(dtype), copy.deepcopy(guard)
    y = guard(x)
    as_on_a_gpu(monkeypatch)
    assert_close(y, twin(x))
    assert y.isfinite().all()
    assert torch.equal(guard.flagged, twin.flagged)
    assert torch.equal(guard.counts, twin.counts)


def sometimes(share, *shape):
    return torch.rand(*shape) < share


def beside_small_ones(column):
    return torch.cat([column[:, None], torch.randn(len(column), 3, dtype=column.dtype)], 1)


SOUND_TABLES = {
    "raw units": lambda n: torch.randn(n, 4) * torch.tensor([1e6, 10, 1e-3, 1]) + 50,
    "skewed": lambda n: (1.5 * torch.randn(n, 6)).exp(),
    "skewed together": lambda n: (torch.randn(n, 1) + 0.3 * torch.randn(n, 6)).exp(),
    "sparse millions": lambda n: beside_small_ones(
        (15 + 1.5 * torch.randn(n)).exp() * sometimes(0.1, n)
    ),
    "gaps set to zero": lambda n: beside_small_ones((2000 + torch.randn(n)) * sometimes(0.9, n)),
    "years, half set to zero": lambda n: (2000 + 5 * torch.randn(n, 8)) * sometimes(0.52, n, 8),
    "rare flags": lambda n: sometimes(torch.logspace(-3, -0.5, 8), n, 8).float(),
    "standardised flags": lambda n: (sometimes(0.01, n, 8).float() - 0.01) / 0.1,
    "two clusters": lambda n: beside_small_ones(5 + torch.randn(n) + 1e4 * sometimes(0.45, n)),
    "float64 far from zero": lambda n: beside_small_ones(1_700_000_037 + torch.randn(n).double()),
    "a clock": lambda n: beside_small_ones(1.7e9 + torch.arange(n).double()),
    "constant": lambda n: beside_small_ones(torch.full((n,), 7.0)),
}


@pytest.mark.parametrize("table", SOUND_TABLES.values(), ids=SOUND_TABLES)
def test_a_sound_table_passes_bit_for_bit_from_the_first_batch(table):
    guard = SampleGuard()
    for x in table(6400).split(64):
        assert torch.equal(guard(x), x)


@pytest.mark.parametrize("missing", [0.1, 0.3, 0.45, 0.9])
@pytest.mark.parametrize(("centre", "dtype"), [(10, torch.float32), (1_700_000_037, torch.float64)])
def test_gaps_change_no_other_value_and_their_fill_settles(missing, centre, dtype):
    x = beside_small_ones(centre + torch.randn(12_800, dtype=dtype))
    x[sometimes(missing, len(x)), 0] = math.nan
    guard = SampleGuard()
    y = torch.cat([guard(batch) for batch in x.split(64)])
    assert torch.equal(y[~x.isnan()], x[~x.isnan()])
    fills = y[6400:][x[6400:].isnan()] - centre
    error = 1.25 / math.sqrt(1600 * (1 - missing))  # of a median of the rows that it has drawn
    assert fills.abs().max() < 3 * error
    assert fills.max() - fills.min() < 2 * error


def test_rows_that_come_in_groups_of_uneven_size_are_sound():
    sizes = torch.tensor([1.0, 1.3, 1.7, 2.2, 2.8]).repeat_interleave(
        torch.tensor([680, 14, 30, 45, 20])
    )
    x = sizes[:, None] * torch.randn(len(sizes), 40).sign() + 0.01 * torch.randn(len(sizes), 40)
    x[:680] *= torch.rand(680, 40)
    guard = SampleGuard().eval()
    guard.teach([x])
    assert torch.equal(guard(x), x)


def test_a_sentinel_stands_apart_from_a_heavy_tail_and_its_neighbours_stay():
    x = torch.randn(6400, 4).exp()
    bad = sometimes(0.15, len(x))
    x[bad, 2] = -99_999
    guard = SampleGuard()
    y = torch.cat([guard(batch) for batch in x.split(64)])
    assert (y != x).nonzero().tolist() == [[row, 2] for row in rows(bad)]
    assert y.min() > -10


@pytest.mark.parametrize("shape", [(12,), (2, 10)])
@pytest.mark.parametrize("size", [1, 16, 1024])
@pytest.mark.parametrize("start", [32, 45])
def test_forty_wholly_bad_batches_are_caught_and_teach_it_nothing(shape, size, start):
    guard = trained(torch.randn(start + 96 * (size == 1), size, *shape))
    for _ in range(40):
        assert guard(255 * torch.randn(size, *shape)).std() < 3
        assert guard.flagged.all()
    x = torch.randn(64, *shape)
    assert torch.equal(guard(x), x)
    assert guard(255 * x).std() < 3


def test_forty_batches_with_one_column_in_other_units_do_not_pass_for_its_tail():
    guard, units = warm((6,)), torch.tensor([200.0, 1, 1, 1, 1, 1])
    for x in torch.randn(40, 64, 6) * units:
        y = guard(x)
        assert y.abs().max() < 50
        assert torch.equal(y[:, 1:], x[:, 1:])


@pytest.mark.parametrize("shape", [(12,), (2, 10)])
@pytest.mark.parametrize(("scale", "shift"), [(8, 0), (255, 0), (1, 1000), (0.001, 0)])
def test_a_lasting_change_is_followed_within_200_batches(shape, scale, shift):
    guard = warm(shape)
    for x in scale * torch.randn(200, 32, *shape) + shift:
        guard(x)
    assert not guard.flagged.any()
    x[3] = (x[3] - shift) * 100 + shift
    guard(x)
    assert rows(guard.flagged) == [3]


def test_a_wide_table_needs_little_state_and_is_guarded_from_its_first_batch():
    def megabytes(guard):
        return sum(buffer.nbytes for buffer in guard.buffers()) / 1e6

    assert megabytes(SampleGuard()) < 1.5
    assert megabytes(SampleGuard(channels=3)) < 0.02
    assert megabytes(SampleGuard(channels=100_000)) < 9
    for guard, columns in (SampleGuard(), 10_000), (SampleGuard(channels=100_000), 100_000):
        x = torch.randn(16, columns)
        x[3, -1] = -9999
        assert (guard(x) != x).nonzero().tolist() == [[3, columns - 1]]


def test_one_row_is_guarded_as_a_batch_of_one():
    guard, x = warm((6,)).eval(), torch.tensor([0.1, -9999, 1, math.nan, 0, 2])
    assert torch.equal(guard(x), guard(x[None])[0])
    assert guard.flagged.tolist() == [True]


def test_a_fault_in_one_small_feature_of_a_sequence_is_found():
    units = torch.tensor([1000, 1, 0.01])
    with pytest.raises(UserError, match="channel_dim=-1 for"):
        SampleGuard()(torch.randn(32, 20, 3) * units)
    guard = trained(torch.randn(4, 32, 20, 3) * units, channel_dim=-1)
    x = torch.randn(8, 20, 3) * units
    x[5, :, 2] *= 200
    assert (guard(x) != x).any(1).nonzero().tolist() == [[5, 2]]


def test_an_infinite_limit_only_repairs_nan_and_inf():
    guard = trained(100 + torch.randn(20, 64, 2), limit=math.inf)
    y = guard(torch.tensor([[1e30, math.nan]]))
    assert y[0].tolist() == pytest.approx([1e30, 100], rel=0.01)
    assert all(buffer.isfinite().all() for buffer in guard.buffers())


def test_teaching_takes_no_notice_of_the_order_and_draws_from_all():
    x = torch.arange(200_000.0)[:, None]
    guard = SampleGuard().eval()
    guard.teach(x.split(10_000))
    assert torch.equal(guard(x), x)
    assert guard(torch.tensor([[math.nan]])).item() == pytest.approx(100_000, rel=0.02)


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
    assert y[0, 0, 0].abs() < 0.05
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


@pytest.mark.parametrize("bad", [slice(None, None, 4), slice(0, 64), slice(-64, None)])
def test_no_pattern_of_rows_misleads_it(bad):
    x = torch.randn(256, 2, 10)
    x[bad] *= 100
    assert rows(trained([x]).flagged) == list(range(256))[bad]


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
    x = torch.randn(64, 64, 3) * units + means  # until then, the bounds are wider
    x[torch.rand(64, 64) < share] *= scale
    mended = trained(x).eval()(x.flatten(0, 1))
    assert ((mended - means).abs() < 12 * units).all()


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
    centre = guard(torch.full((12,), math.nan))
    assert_close(grad[2], ((y - centre) / (x - centre))[2].detach())


def test_state_dict_resumes_a_fresh_guard_to_the_same_bits():
    guard, fresh = warm((2, 10)), SampleGuard()
    with torch.inference_mode():
        fresh.load_state_dict(guard.state_dict())
    for x in 10 * torch.randn(20, 64, 2, 10):
        assert torch.equal(fresh(x), guard(x))
    with pytest.raises(RuntimeError, match="size mismatch"):
        warm((3, 10), channels=3).load_state_dict(guard.state_dict())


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
        ({}, torch.ones(2, 20_000), "channels=20000"),
        ({}, torch.ones(2, 3, device="meta"), "one device"),
    ],
)
def test_a_mistake_is_named(options, x, message):
    with pytest.raises(UserError, match=message):
        SampleGuard(**options)(x)
