import math

import ml_dtypes
import numpy as np
import pytest
import torch

from trimnorm.errors import UserError
from trimnorm.formats import FORMATS, get_format, round_to

FLOATS = [name for name, format in FORMATS.items() if not format.is_integer]
every_format = pytest.mark.parametrize("name", FLOATS)
EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16)


def numpy_type(name):
    return np.float16 if name == "float16" else getattr(ml_dtypes, name)


def cast(values, name):
    with np.errstate(all="ignore"):
        return values.astype(numpy_type(name)).astype(values.dtype)


def assert_same_bits(actual, expected):
    """Equal in every bit, but for the payload of a NaN."""
    actual = actual.numpy()
    number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), ~number)
    np.testing.assert_array_equal(actual[number].view(np.uint8), expected[number].view(np.uint8))


@every_format
def test_every_float16_value_rounds_as_in_ml_dtypes(name):
    assert_same_bits(round_to(torch.tensor(EVERY_FLOAT16), name), cast(EVERY_FLOAT16, name))


@every_format
def test_random_float32_rounds_as_in_ml_dtypes(name):
    random = np.random.default_rng(0)
    any_bits = random.integers(2**32, size=100_000, dtype=np.uint32).view(np.float32)
    in_range = random.normal(size=100_000) * 2.0 ** random.integers(-26, 18, 100_000)
    values = np.concatenate([any_bits, in_range.astype(np.float32)])
    assert_same_bits(round_to(torch.tensor(values), name), cast(values, name))


@every_format
def test_limits_agree_with_ml_dtypes(name):
    ours, theirs = FORMATS[name], ml_dtypes.finfo(numpy_type(name))
    assert ours.largest == float(theirs.max)
    assert ours.smallest_normal == float(theirs.smallest_normal)
    assert ours.smallest_subnormal == float(theirs.smallest_subnormal)
    codes = np.arange(2**ours.bits, dtype=np.uint16 if ours.bits == 16 else np.uint8)
    values = codes.view(numpy_type(name)).astype(np.float32)
    assert ours.finite_values == len(np.unique(values[np.isfinite(values)]))


@every_format
def test_saturation_turns_overflow_into_the_largest_value(name):
    largest = FORMATS[name].largest
    x = torch.tensor([math.inf, -3.4e38, 1.0])
    assert round_to(x, name, saturate=True).tolist() == [largest, -largest, 1.0]


def test_saturation_stays_finite_in_a_narrower_dtype():
    x = torch.tensor([65504.0], dtype=torch.float16)
    assert round_to(x, "bfloat16", saturate=True).item() == 65280


@pytest.mark.parametrize(("widths", "name"), [("e5m10", "float16"), ("e3m4", "float8_e3m4")])
def test_widths_give_the_ieee_style_format(widths, name):
    assert_same_bits(round_to(torch.tensor(EVERY_FLOAT16), widths), cast(EVERY_FLOAT16, name))


def test_float64_is_rounded_once():
    x = torch.tensor([1 + 2.0**-11 + 2.0**-40, 1e300, 1e-42, math.pi], dtype=torch.float64)
    assert round_to(x, "float16")[0] == 1 + 2.0**-10
    assert torch.equal(round_to(x, "e8m23"), x.float().double())
    assert torch.equal(round_to(x, "e11m52"), x)


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float6_e3m2fn", "float8_e4m3fn"])
def test_blocks_follow_the_mx_rule(name):
    random = np.random.default_rng(1)
    values = (random.normal(size=(70, 3)) * [1e-9, 1, 1e9]).astype(np.float32)
    largest = float(ml_dtypes.finfo(numpy_type(name)).max)
    expected = np.empty_like(values)
    for start in range(0, 70, 32):
        block = values[start : start + 32]
        scale = 2 ** (np.floor(np.log2(np.abs(block).max(0))) - math.floor(math.log2(largest)))
        expected[start : start + 32] = cast((block / scale).clip(-largest, largest), name) * scale
    assert_same_bits(round_to(torch.tensor(values), name, block_size=32, dim=0), expected)


def test_an_infinity_spoils_only_its_own_block():
    x = torch.tensor([0.0, 0.0, math.inf, 1.0, 3.0, 1.0])
    expected = torch.tensor([0.0, 0.0, math.nan, math.nan, 3.0, 1.0])
    torch.testing.assert_close(round_to(x, "float4_e2m1fn", block_size=2), expected, equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"saturate": True}, {"block_size": 2}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradient_passes_straight_through(options, dtype):
    x = torch.tensor([0.3, 1e6, -1e-9], dtype=dtype, requires_grad=True)
    rounded = round_to(x, "float8_e4m3fn", **options)
    rounded.backward(torch.tensor([1.0, 2.0, 3.0], dtype=dtype))
    assert rounded.dtype == dtype
    assert x.grad.tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [(), (0, 3)])
@pytest.mark.parametrize("block_size", [None, 32])
def test_scalars_and_empty_tensors_keep_their_shape(shape, block_size):
    assert round_to(torch.ones(shape), "float16", block_size=block_size).shape == shape


@pytest.mark.parametrize(
    ("name", "message"),
    [("fp8", "float8_e4m3fn"), ("e1m3", "2 to 11"), ("float8_e8m0fnu", "block_size")],
)
def test_a_bad_format_is_refused_with_a_remedy(name, message):
    with pytest.raises(UserError, match=message):
        get_format(name)


def test_integers_and_bad_blocks_are_refused():
    with pytest.raises(UserError, match="int64"):
        round_to(torch.arange(3), "float16")
    with pytest.raises(UserError, match="block_size"):
        round_to(torch.ones(3), "float16", block_size=0)


def test_the_unsigned_float8_rounds_as_in_ml_dtypes_and_saturates_at_zero():
    name = "float8_e5m3fnu"
    any_bits = np.random.default_rng(0).integers(2**32, size=200_000, dtype=np.uint32)
    for values in (EVERY_FLOAT16, any_bits.view(np.float32)):
        assert_same_bits(round_to(torch.tensor(values), name), cast(values, name))
    assert round_to(torch.tensor([-1.0, 1e9]), name, saturate=True).tolist() == [0, 114688]
    assert (get_format(name).bits, get_format(name).finite_values) == (8, 255)


def test_a_missing_dimension_or_a_list_of_formats_is_refused():
    with pytest.raises(UserError, match=r"shape \(3,\), got 1"):
        round_to(torch.ones(3), "float16", block_size=2, dim=1)
    with pytest.raises(UserError, match="unknown format"):
        round_to(torch.ones(3), ["float16"])


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int4", 7)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_integers_round_as_in_torchs_fake_quantisation(name, largest, dtype):
    drawn = torch.randn(100_000, generator=torch.Generator().manual_seed(0)) * largest
    x = torch.cat([torch.tensor(EVERY_FLOAT16).float(), drawn]).to(dtype)
    x = x[x.isfinite()]
    expected = torch.fake_quantize_per_tensor_affine(x.float(), 1.0, 0, -largest, largest)
    assert round_to(x, name).dtype == dtype
    assert_same_bits(round_to(x, name).float(), expected.numpy())
    target = get_format(name)
    assert (target.bits, target.largest) == (int(name[3:]), largest)
    assert target.finite_values == len(expected.unique())


def test_an_integer_format_saturates_and_keeps_a_nan():
    rounded = round_to(torch.tensor([math.inf, -1e30, math.nan]), "int8")
    assert_same_bits(rounded, np.float32([127, -127, math.nan]))


def test_blocks_of_int8_are_mxint8():
    """Its elements are multiples of 2⁻⁶ below 2."""
    x = torch.tensor([[5.0, 0.04, -7.999, 1.1], [0.3, -0.001, 0.1, 0.0]])
    scale = 2 ** x.abs().amax(1, keepdim=True).log2().floor()
    expected = (x / scale * 64).round().clamp(-127, 127) / 64 * scale
    assert torch.equal(round_to(x, "int8", block_size=4), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_blocks_need_no_float64_and_give_the_same_values(name):
    class WithoutFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64
            return result

    x = torch.randn(280, 32) * 2.0 ** torch.arange(-155, 125)[:, None]
    with WithoutFloat64():
        found = round_to(x, name, block_size=32)
    assert torch.equal(found, round_to(x.double(), name, block_size=32).float())
