import pytest
import torch
import torch.nn.functional as F

import trimnorm
from tests.kernels import oracle
from tests.kernels.harness import assert_close, with_tails
from trimnorm.functional import filtered_batch_norm


def test_function_takes_the_stored_buffers_and_the_plain_eps():
    keywords = {"target_mean": 0.5, "target_std": 4.0, "threshold": 2.0, "activation": "silu"}
    layer = trimnorm.FilteredBatchNorm2d(3, eps=0.1, momentum=0.3, **keywords)
    buffers = layer.running_mean.clone(), layer.running_var.clone()
    x, residual = with_tails(8, 3, 4, 4), torch.randn(8, 3, 4, 4)
    for training in True, False:
        got = filtered_batch_norm(
            x, *buffers, layer.weight, layer.bias, training, 0.3, 0.1, residual=residual, **keywords
        )
        assert torch.equal(got, layer.train(training)(x, residual=residual))
        assert torch.equal(buffers[0], layer.running_mean)


def test_bias_without_weight():
    x, bias = with_tails(50, 3), torch.randn(3, requires_grad=True)
    y = filtered_batch_norm(x, None, None, None, bias, training=True)
    assert_close(y, oracle.formula(x, None, bias).y, 1e-5)
    assert torch.autograd.grad(y.sum(), bias)[0].tolist() == [50] * 3


def test_without_filtering_it_is_the_stock_function():
    x = with_tails(8, 3, 4, 4, 2, 2)
    got = filtered_batch_norm(x, None, None, training=True, threshold=None)
    torch.testing.assert_close(got, F.batch_norm(x, None, None, training=True))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": torch.randn(40)}, r"\(N, C, \.\.\.\)"),
        ({"x": torch.ones(40, 3, dtype=torch.int64)}, "floating-point input, got torch.int64"),
        ({"weight": torch.ones(4)}, r"3 channels, but weight has shape \(4,\)"),
        ({"running_var": torch.ones(2)}, r"3 channels, but running_var has shape \(2,\)"),
        ({"bias": torch.ones(3, device="meta")}, "on cpu, but bias is on meta"),
        ({"residual": torch.ones(40, 1)}, r"shape \(40, 3\), got \(40, 1\)"),
        ({"running_var": None}, "both running_mean and running_var"),
        ({"running_mean": None, "running_var": None, "training": False}, "both running_mean"),
        ({"momentum": None}, "momentum must be a number"),
        ({"eps": 0.0}, "eps must be greater than 0"),
    ],
)
def test_bad_argument_is_named_and_changes_nothing(changed, message):
    mean = torch.zeros(3)
    arguments = {"x": torch.randn(40, 3), "running_mean": mean, "running_var": torch.ones(3)}
    with pytest.raises(ValueError, match=message):
        filtered_batch_norm(**{**arguments, "training": True, **changed})
    assert not mean.any()


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, **options: filtered_batch_norm(x, None, None, training=True, **options),
        lambda x, **options: trimnorm.FilteredBatchNorm1d(1, **options)(x),
        lambda x, **options: trimnorm.SyncFilteredBatchNorm(1, **options)(x),
        lambda x, **options: trimnorm.FilteredGroupNorm(1, 1, **options)(x),
        lambda x, **options: trimnorm.convert(torch.nn.BatchNorm1d(1), **options)(x),
    ],
)
def test_floor_is_on_by_default_and_changes_nothing_without_a_threshold(norm):
    x = torch.tensor([[[0.01, -0.01] * 49 + [0.01, 300]]], requires_grad=True)
    assert norm(x).max().item() == pytest.approx(100.5, rel=1e-3)
    assert norm(x, variance_floor=0).max().item() == pytest.approx(28_600, rel=1e-3)
    outputs = norm(x, threshold=None), F.batch_norm(x, None, None, training=True)
    grad = torch.randn_like(x)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, x, grad)) for y in outputs))
