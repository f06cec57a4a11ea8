"""Kernels that do not build, or give wrong numbers, cost one warning and never a step."""

import itertools

import pytest
import torch

import trimnorm
from tests.kernels import oracle
from tests.kernels.harness import DENSE, assert_close, with_tails
from trimnorm.kernels import dispatch, selfcheck
from trimnorm.kernels.layout import extent
from trimnorm.kernels.portable import Portable


class Sound(Portable):
    name = "triton"


class WithoutCompiler(Sound):
    def moments(self, x):
        raise RuntimeError("Failed to find C compiler.")


class WrongGradient(Sound):
    def backward_apply(self, *arguments):
        return 1.01 * super().backward_apply(*arguments)


class WithoutBfloat16(Sound):
    def moments(self, x):
        if x.dtype is torch.bfloat16:
            raise RuntimeError("Feature '.bf16' requires .target sm_80 or higher")
        return super().moments(x)


class WrongCodes(Sound):
    def rebuild(self, codes, out, activation):
        out.fill_(1)


class NotANumber(Sound):
    def apply(self, *arguments):
        return super().apply(*arguments) * torch.nan


@pytest.fixture
def install(monkeypatch):
    """Have the CPU treated as a GPU on first use, with these kernels."""
    monkeypatch.setattr(dispatch, "fastest", lambda x: "triton")
    monkeypatch.setattr(dispatch, "_faults", {})
    monkeypatch.setattr(dispatch, "_loaded", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    return lambda kind: dispatch._loaded.update(triton=kind(narrow=False))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (WithoutCompiler, "Failed to find C compiler.*python3-dev"),
        (WrongGradient, "input gradient disagrees.*trimnorm doctor"),
        (NotANumber, "output disagrees"),
    ],
)
def test_faulty_kernels_give_way_to_the_portable_backend(install, kind, message):
    install(kind)
    layer, x = trimnorm.FilteredBatchNorm2d(3), with_tails(8, 3, 4, 4).requires_grad_()
    with pytest.warns(UserWarning, match=message) as warned:
        outputs = [layer(x), layer(x)]
    outputs[1].sum().backward()
    assert len(warned) == 1
    assert_close(outputs[0], oracle.formula(x).y, 2e-5)
    assert layer.num_batches_tracked == 2
    assert trimnorm.status(layer)[0].backend == "torch"
    assert dispatch.obstacle(x) in str(warned[0].message)


@pytest.mark.filterwarnings("error")
def test_check_leaves_no_trace_in_the_callers_state(install):
    install(Sound)
    layer, x = trimnorm.FilteredBatchNorm2d(3), with_tails(8, 3, 4, 4)
    random = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        layer(x)
    assert trimnorm.status(layer)[0].backend == "triton"
    assert torch.equal(torch.get_rng_state(), random)


def test_check_ignores_a_default_device_that_holds_in_its_thread():
    with torch.device("meta"):
        arguments = torch.device("cpu"), torch.float32, torch.contiguous_format
        assert selfcheck._fault(Sound(narrow=False), *arguments) is None


def test_check_makes_the_gpu_current_that_it_checks(monkeypatch):
    current = []

    def select(device):
        current.append(device)
        raise RuntimeError("no such GPU")

    monkeypatch.setattr(torch.cuda, "device", select)
    selfcheck.fault(Sound(narrow=False), torch.device("cuda:1"), torch.float32)
    assert current == [torch.device("cuda:1")]


def test_package_that_fails_to_import_gives_way_too(install, monkeypatch):
    monkeypatch.setattr(dispatch, "fastest", lambda x: "numba")
    monkeypatch.setitem(dispatch._MODULES, "numba", "trimnorm.kernels.broken")
    layer = trimnorm.FilteredBatchNorm1d(3)
    with pytest.warns(UserWarning, match="ModuleNotFoundError.*reinstall numba"):
        layer(torch.randn(40, 3))
    assert trimnorm.status(layer)[0].backend == "torch"


def test_each_dtype_is_judged_by_itself(install):
    install(WithoutBfloat16)
    layer, x = trimnorm.FilteredBatchNorm2d(3), with_tails(8, 3, 4, 4)
    layer(x)
    assert trimnorm.status(layer)[0].backend == "triton"
    with pytest.warns(UserWarning, match="torch.bfloat16.*sm_80.*too old"):
        layer(x.bfloat16())
    assert trimnorm.status(layer)[0].backend == "torch"


@pytest.mark.parametrize(
    ("fastest", "message"), [("numba", "numba is not installed"), ("torch", "no kernels for cpu")]
)
def test_portable_backend_never_stands_in_without_one_warning(
    install, monkeypatch, fastest, message
):
    monkeypatch.setattr(dispatch, "fastest", lambda x: fastest)
    dispatch._loaded["numba"] = "numba is not installed"
    layer, x = trimnorm.FilteredBatchNorm1d(3), torch.randn(40, 3)
    with pytest.warns(UserWarning, match=message) as warned:
        layer(layer(x))
    assert len(warned) == 1


def test_faulty_codes_leave_the_gradient_exact(install):
    install(WrongCodes)
    model = torch.nn.Sequential(torch.nn.Tanh(), trimnorm.FilteredBatchNorm2d(3))
    x, grad = torch.randn(8, 3, 32, 32, requires_grad=True), torch.randn(8, 3, 32, 32)
    want = torch.autograd.grad(model(x), model[1].weight, grad)
    with pytest.warns(UserWarning, match="rebuilt output disagrees"), trimnorm.compress(model):
        y = model(x)
    assert torch.equal(torch.autograd.grad(y, model[1].weight, grad)[0], want[0])


def test_shapes_reach_the_held_and_the_split_path():
    plan = pytest.importorskip("trimnorm.kernels.gpu.plan")
    for memory_format, shapes in selfcheck.SHAPES.items():
        for processors, itemsize in itertools.product([40, 132], [2, 4]):
            inputs = (torch.empty(shape, memory_format=memory_format) for shape in shapes)
            held, split = (
                plan.plan_for(*extent(x), itemsize, plan.Limits(processors)) for x in inputs
            )
            assert held.tile.held
            assert split.splits > 1


@pytest.mark.parametrize("bits", [8, 4])
def test_every_backend_that_writes_codes_passes_with_them(on, bits):
    x = torch.zeros(2, 2, device=on.device)
    backend = dispatch.choose(x, on.backend)
    bits *= backend.writes_codes
    assert selfcheck.fault(backend, x.device, x.dtype, bits == 4, bits) is None


@pytest.mark.parametrize("layout", DENSE)
def test_every_backend_passes_in_every_dtype(on, layout):
    for dtype in on.dtypes:
        x = layout(torch.zeros(2, 2, 2, dtype=dtype, device=on.device))
        backend = dispatch.choose(x, on.backend)
        assert selfcheck.fault(backend, x.device, dtype, x.is_contiguous()) is None
