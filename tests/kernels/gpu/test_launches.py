"""What a step asks of the host: launches, and kernels to compile. Nothing is launched."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

import trimnorm
from tests.kernels.gpu.offline import Case, step
from tests.kernels.harness import Recorder, offset
from trimnorm.bench.cases import resnet50
from trimnorm.kernels import dispatch, route
from trimnorm.kernels.contract import Inputs, Settings
from trimnorm.kernels.gpu import backend, launch
from trimnorm.kernels.gpu.plan import Limits

H100 = backend.Triton(Limits(processors=132))


@pytest.fixture
def seen(monkeypatch):
    """The launches that went through Triton's dispatch, and those that went past it."""
    seen = SimpleNamespace(dispatched=[], direct=[])

    def dispatched(*arguments, **options):
        seen.dispatched.append(arguments)
        run = lambda *arguments: seen.direct.append(arguments)  # noqa: E731
        return SimpleNamespace(run=run, function=0, packed_metadata=0)

    gpu = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    monkeypatch.setattr(launch.entry, "enter", SimpleNamespace(run=dispatched))
    monkeypatch.setattr(launch, "driver", SimpleNamespace(active=gpu))
    monkeypatch.setattr(launch, "_INTERPRETED", False)
    monkeypatch.setattr(launch, "_compiled", {})
    return seen


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("batch", [32, 64, 256])
def test_fused_resnet_50_compiles_at_most_twelve_kernels(seen, batch, channels_last):
    for shape in resnet50(batch):
        for activation, residual in (None, False), ("relu", False), ("relu", True):
            step(H100, Case(shape, torch.float16, channels_last, activation, residual))
    assert 4 <= len(seen.dispatched) <= 12


def test_channels_last_layer_takes_five_launches_and_none_of_torchs(seen, monkeypatch):
    monkeypatch.setattr(dispatch, "choose", lambda x, forced: H100)
    monkeypatch.setattr(route, "_needs_operator", lambda *tensors: False)
    layer = trimnorm.FilteredBatchNorm2d(64, device="meta", activation="relu")
    x = torch.empty(256, 64, 56, 56, device="meta", memory_format=torch.channels_last)
    with Recorder() as torchs:
        torch.autograd.grad(layer(x.requires_grad_()), x, x)
    assert len(seen.dispatched) + len(seen.direct) == 5
    assert all("empty" in name or "detach" in name for name in torchs.operations)


def test_kernel_is_reused_only_for_tensors_like_those_that_it_was_compiled_for(seen):
    x, weight = torch.zeros(8, 4, 4, 4), torch.ones(4)
    alike = [Inputs(x, weight), Inputs(x + 1, offset(weight))]
    unlike = [Inputs(offset(x), weight), Inputs(x.half(), weight), Inputs(x, weight.half())]
    unlike += [Inputs(x), Inputs(x, weight, None, x), Inputs(x, weight, None, offset(x))]
    for inputs in alike + unlike:
        H100.forward(inputs, Settings(4.0, 1e-5), None, None)
    assert (len(seen.dispatched), len(seen.direct)) == (1 + len(unlike), 1)
