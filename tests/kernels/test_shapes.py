"""Shapes and strides that broke other norm layers."""

import pytest
import torch
from torch import nn

import trimnorm
from tests.kernels.harness import DENSE, STRIDED, assert_close, channels_last, with_tails

SHAPES = [
    (40, 1),
    (40, 3),
    (300, 70),
    (2, 3, 33),
    (8, 1, 5, 5),
    (40, 6, 1, 1),
    (4, 20, 7, 7),
    (1, 3, 9, 9),
    (3, 2, 67, 71),
    (6, 2049, 2, 2),
    (3, 4, 2, 3, 5),
]


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shape_matches_the_formula(on, shape, layout):
    on.check(with_tails(*shape), layout=layout, threshold=3.0)


@pytest.mark.parametrize("shape", [(1, 4), (1, 4, 1), (1, 4, 1, 1), (1, 4, 1, 1, 1)], ids=str)
def test_one_value_per_channel_is_refused_in_training(on, shape):
    with pytest.raises(ValueError, match="Expected more than 1 value per channel when training"):
        on.run(torch.randn(shape))


def test_one_image_in_eval_equals_its_row_of_a_batch(on):
    x = with_tails(8, 3, 5, 5)
    layer = on.run(x, target_std=2.0, activation="relu").layer.eval()
    assert_close(on.run(x[2:3], layer=layer).y, on.run(x, layer=layer).y[2:3], 1e-6)


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("shape", [(0, 3), (0, 3, 4, 4), (2, 3, 0, 4)], ids=str)
def test_empty_batch_changes_nothing(on, shape, activation):
    x = torch.empty(shape)
    got = on.run(x, residual=x, activation=activation)
    assert got.y.shape == got.grads["x"].shape == got.grads["residual"].shape == shape
    assert got.grads["weight"].tolist() == got.grads["bias"].tolist() == [0, 0, 0]
    assert got.layer.running_mean.tolist() == [0, 0, 0]
    assert got.layer.running_var.tolist() == [1, 1, 1]


@pytest.mark.parametrize("layout", DENSE + STRIDED)
@pytest.mark.parametrize("shape", [(4, 3, 9), (4, 3, 5, 6), (4, 3, 2, 5, 6)], ids=str)
def test_output_has_the_stock_layers_strides(on, shape, layout):
    x = torch.randn(shape)
    stock = nn.functional.batch_norm(layout(x), None, None, training=True)
    assert on.run(x, layout=layout).y.stride() == stock.stride()


@pytest.mark.parametrize("layout", STRIDED)
def test_strided_input_equals_its_contiguous_copy(on, layout):
    x, grad = with_tails(6, 3, 5, 4), torch.randn(6, 3, 5, 4)
    want, got = on.run(x, grad), on.run(x, grad, layout=layout)
    torch.testing.assert_close((got.y, got.grads), (want.y, want.grads))


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("other", [*DENSE, *STRIDED, lambda t: t[:1, :, :1].expand(t.shape)])
def test_gradient_and_residual_may_have_other_strides(on, layout, other):
    x = layout(with_tails(6, 3, 5, 4))
    grad, residual = other(torch.randn(x.shape)), other(torch.randn(x.shape))
    want = on.run(x, grad.contiguous(), residual.contiguous(), activation="silu")
    got = on.run(x, grad, residual, activation="silu")
    torch.testing.assert_close((got.y, got.grads), (want.y, want.grads), rtol=0, atol=0)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("channels", [3, 5])
def test_wrong_channel_count_names_both_numbers(on, channels, affine):
    layer = trimnorm.FilteredBatchNorm2d(4, affine=affine, track_running_stats=affine)
    with pytest.raises(ValueError, match=f"built for 4 channels.* has {channels}"):
        on.run(torch.randn(8, channels, 3, 3), layer=layer.to(on.device))


def test_saved_tensor_hook_may_change_the_strides(on):
    x, grad = channels_last(with_tails(6, 3, 5, 4)), torch.randn(6, 3, 5, 4)
    want = on.run(x, grad, x, activation="relu")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        got = on.run(x, grad, x, activation="relu")
    torch.testing.assert_close(got.grads, want.grads)
