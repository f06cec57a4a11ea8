"""What the block promises of any model: forward is untouched, and autograd works as ever."""

import copy
import gc
import pickle
import random
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.resnet import BasicBlock

import trimnorm
from tests.compression.helpers import (
    Around,
    compared,
    error,
    gradient_of,
    images,
    loss_of,
    small_cnn,
    step,
)
from trimnorm.bench.unet import UNet
from trimnorm.common.memory import peak_bytes
from trimnorm.errors import UserError


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("fuse", [None, False, True])
def test_outputs_statistics_and_random_streams_are_stocks_bit_for_bit(fuse, bits):
    stock = small_cnn() if fuse is None else trimnorm.convert(small_cnn(), fuse=fuse)
    ours, x, python_state = copy.deepcopy(stock), images(), random.getstate()
    expected, torch_state = step(stock, x), torch.get_rng_state()
    found = step(ours, x, bits)
    assert torch.equal(found.output, expected.output)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert 0 < error(found.gradient, expected.gradient) < (0.02 if bits == 8 else 0.3)
    assert torch.equal(step(ours, x, bits).gradient, found.gradient)


@pytest.mark.parametrize("training_elsewhere", [False, True])
def test_frozen_transformer_keeps_its_fast_path(training_elsewhere):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    padding = torch.arange(9) > torch.tensor([[8], [4]])
    model = Around(nn.Linear(16, 2), lambda x: encoder(x, src_key_padding_mask=padding))
    model.encoder, x = encoder.eval().requires_grad_(False), torch.randn(2, 9, 16)
    with torch.set_grad_enabled(training_elsewhere):
        expected = model(x)
        with trimnorm.compress(model):
            assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm2d, (8, 1, 96, 96)),
        (partial(nn.GroupNorm, 4), (8, 1, 96, 96)),
        (nn.InstanceNorm3d, (4, 1, 32, 32, 32)),
    ],
)
def test_peak_of_a_unets_step_is_halved(norm, shape):
    model, x = UNet(norm, (16, 32, 64), dims=len(shape) - 2), torch.randn(shape)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # with many, a convolution this small is not taken in parts
    try:
        stock = peak_bytes(lambda: step(model, x), x.device)
        assert peak_bytes(lambda: step(model, x, 8), x.device) < 0.5 * stock
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_fusion_stays_on_and_the_next_layer_saves_nothing(layout):
    stock = nn.Sequential(
        nn.Conv2d(1, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), BasicBlock(16, 16), nn.Conv2d(16, 2, 1)
    ).to(memory_format=layout)
    fused, x = trimnorm.convert(copy.deepcopy(stock), fuse=True), torch.randn(4, 1, 16, 16)
    assert 0 < compared(fused, x)[0] < 0.02
    plain, ours = step(stock, x, 8).saved, step(fused, x, 8).saved
    # Stock packs each norm's input and each ReLU's output. Fused, only the residual's output is.
    assert ours.after / plain.after == pytest.approx(4 / 6, abs=0.04)
    assert ours.before == pytest.approx(plain.before, rel=0.01)


def test_fused_output_that_is_changed_in_place_gets_codes_of_its_own():
    model = trimnorm.convert(small_cnn(), fuse=True)
    model[3].inplace = True
    assert 0 < compared(model, images())[0] < 0.02


def test_backward_after_the_block_and_again_with_retain_graph():
    model, x = small_cnn(inplace=True), images()
    inside = step(model, x, 8).gradient
    torch.manual_seed(1)
    with trimnorm.compress(model):
        loss = loss_of(model(x))
    for retain in True, False:
        model.zero_grad()
        loss.backward(retain_graph=retain)
        assert torch.equal(gradient_of(model), inside)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_gradient_accumulation():
    model, batches = small_cnn().eval(), [images(), images()]
    expected = sum(step(model, x).gradient for x in batches)
    model.zero_grad()
    with trimnorm.compress(model):
        for x in batches:
            loss_of(model(x)).backward()
    assert 0 < error(gradient_of(model), expected) < 0.02


@pytest.mark.parametrize("fuse", [False, True])
def test_double_backward_of_a_gradient_penalty(fuse):
    model, x = small_cnn(), images().requires_grad_()
    model[6] = nn.GELU()
    model = trimnorm.convert(model, fuse=True) if fuse else model

    def penalty(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    stock, ours = step(model, x, 0, penalty), step(model, x, 8, penalty)
    assert 0 < error(ours.gradient, stock.gradient) < 0.03


def test_torch_func_works_inside_the_model():
    model = Around(lambda x: F.gelu(torch.func.grad(lambda y: y.sin().sum())(x)))
    assert 0 < compared(model, images())[0] < 0.02


@pytest.mark.parametrize(
    "operation",
    [lambda x: x.exp().add_(1), lambda x: F.relu(x).add_(1), lambda x: F.gelu(x) + x.zero_()],
)
def test_change_in_place_inside_the_model_still_raises(operation):
    for bits in 0, 8:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            step(Around(operation), images(), bits)


@pytest.mark.parametrize("changed", ["input", "weight", "output"])
def test_change_in_place_after_forward_still_raises(changed):
    model, x = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU()), images()
    with trimnorm.compress(model):
        y = model(x)
    loss = y.sum()
    with torch.no_grad():
        {"input": x, "weight": model[0].weight, "output": y}[changed].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_its_graph_or_waits_for_the_garbage_collector(backward):
    storages = []

    def operation(x):
        y = x.softmax(1)
        storages.extend(weakref.ref(each.untyped_storage()) for each in (x, y))
        return F.gelu(x) + y

    model = Around(operation)
    gc.disable()
    try:
        with trimnorm.compress(model):
            loss = model(images()).sum()
            assert [each() is None for each in storages] == [True, False]
            if backward:
                loss.backward()
            else:
                del loss
            assert storages[1]() is None
    finally:
        gc.enable()


def test_other_models_and_later_calls_are_untouched_even_after_an_error():
    model, x = small_cnn(), images()
    expected = step(model, x).gradient
    with trimnorm.compress(model, bits=4):
        other = pickle.loads(pickle.dumps(model))
        assert torch.equal(step(other, x).gradient, expected)
        with pytest.raises(RuntimeError, match="channels"):
            model(x[:, :2])
        assert not torch.equal(step(model, x).gradient, expected)
    assert torch.equal(step(model, x).gradient, expected)


def test_report_gives_the_bytes_that_autograd_holds_and_the_largest_exact_tensors():
    model, x = small_cnn(), images()
    model[6], held = nn.Softmax(1), {}

    def note(tensor):
        if not isinstance(tensor._base if tensor._is_view() else tensor, nn.Parameter):
            held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        model(x)
    with trimnorm.compress(model) as saved:
        for batch in x, x, x[:2]:
            model(batch).sum().backward()
    assert saved.before == sum(each.nbytes() for each in held.values())
    lines = str(saved).splitlines()
    assert f"{saved.before / 1e3:.1f} kB before, {saved.after / 1e3:.1f} kB after" in lines[0]
    assert " ".join(lines[3].split()) == "6 (8, 8, 16, 16) 65.5 kB saved by softmax"


def test_parts_called_one_by_one_are_one_pass(monkeypatch):
    monkeypatch.setattr("trimnorm.compression.convolution._BYTES_PER_THREAD", 1)
    model, x = small_cnn(), images()
    whole = step(model, x, 8).saved
    with trimnorm.compress(model) as saved:
        for _ in range(2):
            model[4:](model[:4](x)).sum().backward()
    assert saved.before == whole.before
    assert saved.after < 0.4 * saved.before


def test_block_that_packs_nothing_says_so():
    model = small_cnn()
    with trimnorm.compress(model) as saved, torch.no_grad():
        model(images())
    assert "Nothing was packed" in str(saved)
    with pytest.warns(UserWarning, match="never ran"), trimnorm.compress(model):
        copy.deepcopy(model)(images())


@pytest.mark.parametrize("bits", [0, 2, 16, "8", None, True])
def test_other_bits_are_refused(bits):
    with pytest.raises(UserError, match="bits must be 8 or 4, got"):
        trimnorm.compress(small_cnn(), bits)


def test_model_in_a_block_and_what_is_no_model_are_refused():
    model = small_cnn()
    with trimnorm.compress(model):
        for again in model, model[0], nn.Sequential(model):
            with pytest.raises(UserError, match="already inside"), trimnorm.compress(again):
                pass
        model(images())
    with pytest.raises(UserError, match="needs the model"):
        trimnorm.compress(model.parameters())
