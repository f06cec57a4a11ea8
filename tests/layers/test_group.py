import pytest
import torch
from torch import nn

import trimnorm
from tests.kernels import oracle
from tests.kernels.harness import DENSE, assert_close, with_tails
from trimnorm import FilteredGroupNorm


@pytest.mark.parametrize("shape", [(3, 6), (1, 6, 9), (2, 6, 5, 4), (2, 6, 2, 3, 4)], ids=str)
@pytest.mark.parametrize("groups", [1, 2])
def test_without_filtering_it_is_the_stock_layer(on, groups, shape):
    stock = nn.GroupNorm(groups, 6, device=on.device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    ours = FilteredGroupNorm(groups, 6, device=on.device, threshold=None)
    ours.load_state_dict(stock.state_dict())
    x, grad = with_tails(*shape), torch.randn(shape)
    got, leaf = on.run(x, grad, layer=ours), x.double().requires_grad_()
    y = stock.cpu().double()(leaf)
    assert_close(got.y, y.detach(), 1e-5)
    wanted = torch.autograd.grad(y, [leaf, *stock.parameters()], grad.double())
    for found, expected in zip(got.grads.values(), wanted, strict=True):
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("training", [True, False])
def test_each_samples_group_is_filtered_on_its_own(on, layout, training):
    keywords = {"threshold": 2.0, "target_mean": 0.5, "target_std": 2.0, "activation": "silu"}
    layer = FilteredGroupNorm(2, 6, device=on.device, **keywords).train(training)
    x, grad, residual = with_tails(2, 6, 5, 4), torch.randn(2, 6, 5, 4), torch.randn(2, 6, 5, 4)
    got, kept = on.run(x, grad, residual, layer=layer, layout=layout), 0
    for sample in range(2):
        for group in slice(0, 3), slice(3, 6):
            part, g, r = (t[sample, group].reshape(-1, 1) for t in (x, grad, residual))
            want = oracle.formula(part, residual=r, grad=g, **keywords)
            assert_close(got.y[sample, group].reshape(-1, 1), want.y, 1e-5)
            assert_close(got.grads["x"][sample, group].reshape(-1, 1), want.grads["x"], 1e-5)
            kept += want.kept.item()
    assert got.y.stride() == layout(x).stride()
    assert trimnorm.status(layer)[0].dropped == pytest.approx(1 - kept / x.numel())


def test_half_input_gives_half_output():
    x = with_tails(2, 6, 5, 4).bfloat16()
    y = FilteredGroupNorm(2, 6)(x)
    assert y.dtype == torch.bfloat16
    assert_close(y, FilteredGroupNorm(2, 6)(x.float()).detach(), 8e-3)


def test_empty_batch_gives_zero_gradients(on):
    got = on.run(torch.empty(0, 6, 4, 4), layer=FilteredGroupNorm(2, 6, device=on.device))
    assert got.y.shape == (0, 6, 4, 4)
    assert not got.grads["weight"].any()


def test_wrong_channel_count_names_both_numbers():
    with pytest.raises(ValueError, match=r"built for 6 channels.* has 4"):
        FilteredGroupNorm(2, 6, affine=False)(torch.randn(2, 4, 9))
