"""Whatever watches or replaces a half of a fused pair sees what it sees in the stock model."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as every_module

from tests.surgery.models import ZOO, assert_close, fused, images, stock_and_fused
from trimnorm.common.operations import watch_operations
from trimnorm.surgery import convert

ACTIVATIONS = nn.ReLU, nn.SiLU


def shift_output(module, args, output):
    return output + 0.5 if isinstance(module, (nn.BatchNorm2d, *ACTIVATIONS)) else output


def shift_input(module, args):
    return args[0] + 0.5 if isinstance(module, ACTIVATIONS) else None


def guide(module, grad_input, grad_output):
    """Guided backpropagation."""
    return (grad_input[0].clamp(min=0),) if isinstance(module, ACTIVATIONS) else None


def each(kind, change):
    @contextmanager
    def observe(model):
        for module in model.modules():
            if isinstance(module, kind):
                change(module)
        yield

    return observe


@contextmanager
def replaced_on_the_class(model):
    with (
        mock.patch.object(nn.ReLU, "forward", lambda self, x: x.tanh()),
        mock.patch.object(nn.SiLU, "forward", lambda self, x: x.tanh()),
    ):
        yield


class TanhForActivations(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return args[0].tanh() if function in (F.relu, F.silu) else function(*args, **kwargs or {})


OBSERVERS = {
    "hook on the norms": each(nn.BatchNorm2d, lambda m: m.register_forward_hook(shift_output)),
    "hook": each(ACTIVATIONS, lambda m: m.register_forward_hook(shift_output)),
    "pre-hook": each(ACTIVATIONS, lambda m: m.register_forward_pre_hook(shift_input)),
    "backward hook": each(ACTIVATIONS, lambda m: m.register_full_backward_hook(guide)),
    "backward pre-hook": each(
        ACTIVATIONS, lambda m: m.register_full_backward_pre_hook(lambda _, g: (g[0].abs(),))
    ),
    "global hook": lambda _: every_module.register_module_forward_hook(shift_output),
    "global pre-hook": lambda _: every_module.register_module_forward_pre_hook(shift_input),
    "replaced forward": each(ACTIVATIONS, lambda m: setattr(m, "forward", torch.tanh)),
    "replaced on the class": replaced_on_the_class,
    "function mode": lambda _: TanhForActivations(),
}


@pytest.mark.parametrize("name", ["chain", "timm-basic", "timm-efficientnet"])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_training_outputs_and_gradients_are_the_stock_models(name, observer):
    x, results = images(3, 64).double().requires_grad_(), []
    for model in stock_and_fused(ZOO[name]().double(), threshold=None):
        for module in model.modules():
            if isinstance(module, ACTIVATIONS):
                module.inplace = False  # as backward hooks demand
        with OBSERVERS[observer](model):
            output = model.train()(x)
            results.append((output, torch.autograd.grad(output.sin().sum(), x)))
    assert_close(*results, 1e-8)


def test_only_the_hooked_pair_is_unfused_and_only_while_it_is_hooked():
    model = convert(ZOO["chain"](), fuse=True)
    with model[2].register_forward_hook(shift_output):
        assert fused(model) == {"4": "silu"}
    assert fused(model) == {"1": "relu", "4": "silu"}


def test_forward_replaced_on_a_blocks_class_after_fusing_is_the_one_that_runs(monkeypatch):
    from torchvision.models.resnet import BasicBlock

    block, x = convert(BasicBlock(3, 3), fuse=True), images()
    monkeypatch.setattr(BasicBlock, "forward", lambda self, x: -x)
    assert torch.equal(block(x), -x)


def test_compiling_is_not_taken_for_exporting(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)  # as torch 2.11 compiles
    monkeypatch.setattr(F, "batch_norm", None)  # an exported training graph gets one
    assert fused(convert(ZOO["chain"](), fuse=True)) == {"1": "relu", "4": "silu"}


def test_trimnorms_own_function_mode_keeps_the_fusion():
    model, seen = convert(ZOO["torchvision-basic"](), fuse=True), []

    def record(function, args, kwargs):
        seen.append(function)
        return function(*args, **kwargs)

    with watch_operations(model, {F.relu: record, F.conv2d: record}, block="test"):
        model(images())
    assert set(seen) == {F.conv2d}
