"""What only a real GPU can show."""

import copy

import pytest
import torch

import trimnorm
from tests.kernels.harness import DENSE, Harness, with_tails

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

SHAPES = [(32, 64, 7, 7), (64, 32, 14, 14), (32, 16, 56, 56)]  # held, whole, split


def step(layer, x, grad):
    with trimnorm.backend("triton"):
        y = layer(x)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], grad)


def inputs(shape, layout, device="cuda"):
    x, grad = (layout(with_tails(*shape).to(device)) for _ in range(2))
    return x.requires_grad_(), grad


def assert_same_bits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_full_size_layer_matches_the_formula(dtype, shape, layout):
    # Whole numbers, so that among so many values none lies within rounding of the threshold.
    x, residual = with_tails(*shape).round().to(dtype), torch.randn(shape).to(dtype)
    Harness("triton", "cuda").check(x, residual=residual, layout=layout, activation="relu")


@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("shape", SHAPES)
def test_many_repeats_give_the_same_bits(shape, layout):
    x, grad = inputs(shape, layout)
    layers = [trimnorm.FilteredBatchNorm2d(shape[1], device="cuda") for _ in range(50)]
    first, *others = [(step(layer, x, grad), layer.state_dict()) for layer in layers]
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("layout", DENSE)
@pytest.mark.parametrize("shape", SHAPES)
def test_step_never_waits_for_the_gpu_and_replays_from_a_graph(shape, layout, momentum):
    x, grad = inputs(shape, layout)
    layer = trimnorm.FilteredBatchNorm2d(shape[1], momentum=momentum, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, x, grad)  # compiles
    torch.cuda.synchronize()
    eager = copy.deepcopy(layer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step(layer, x, grad)

    for _ in range(2):
        x.data.copy_(with_tails(*shape))
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            want = step(eager, x, grad)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_same_bits((replayed, layer.state_dict()), (want, eager.state_dict()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_need_not_be_on_the_current_device():
    x, grad = inputs(SHAPES[0], DENSE[0])
    layer = trimnorm.FilteredBatchNorm2d(x.shape[1], device="cuda:0")
    moved = copy.deepcopy(layer).to("cuda:1"), x.to("cuda:1"), grad.to("cuda:1")
    torch.testing.assert_close(step(*moved), step(layer, x, grad), check_device=False)


@pytest.mark.parametrize("layout", DENSE)
def test_more_than_two_to_the_31_elements(layout):
    """Copies of a batch have that batch's statistics, so each must get that batch's results."""
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of free GPU memory")
    x, grad = (t.detach().round().half() for t in inputs((1, 8, 128, 128), layout))
    layer = trimnorm.FilteredBatchNorm2d(8, affine=False, device="cuda")
    copies = 2**31 // x.numel() + 3
    big_x, big_grad = (layout(t.repeat(copies, 1, 1, 1)) for t in (x, grad))
    got = step(layer, big_x.requires_grad_(), big_grad)
    for big, small in zip(got, step(layer, x.requires_grad_(), grad), strict=True):
        for row in 0, copies // 2, -1:
            torch.testing.assert_close(big[row], small[0], rtol=2e-3, atol=2e-3)
