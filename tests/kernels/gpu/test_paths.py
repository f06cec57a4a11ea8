"""Each path against the formula. The shared suite's small shapes reach only the first."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

pytest.importorskip("triton")

from tests.kernels import oracle
from tests.kernels.gpu.paths import DEVICE, PATHS
from tests.kernels.harness import Recorder, assert_close, with_tails
from tests.kernels.test_codes import both, error
from trimnorm.kernels import dispatch
from trimnorm.kernels.contract import COLLAPSED, DROPPED, STEPS, Inputs, Running, Saved, Settings
from trimnorm.kernels.reference import REFERENCE

pytestmark = pytest.mark.slow

SETTINGS = Settings(2.0, 1e-5, 0.5, 2.0, 0.01, "silu")


@pytest.fixture(params=PATHS)
def path(request):
    return PATHS[request.param]


@pytest.fixture
def on(path, monkeypatch):
    return path.harness(monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "add", "settings"),
    [
        (torch.float32, False, {"activation": "relu", "target_mean": 0.5, "target_std": 2.0}),
        (torch.float32, True, {"activation": "silu", "threshold": 2.0, "variance_floor": 0.7}),
        (torch.bfloat16, True, {"activation": "relu", "affine": False}),
        (torch.float16, False, {"threshold": None}),
    ],
)
def test_path_matches_the_formula(on, path, dtype, add, settings):
    x = (with_tails(*path.shape) + 3).to(dtype)
    residual = torch.randn(path.shape).to(dtype) if add else None
    on.check(x, residual=residual, layout=path.arrange, **settings)


def test_extreme_values_cost_the_others_no_precision(on, path):
    x = torch.randn(path.shape)
    x[:, 0] = 1e4 + 0.01 * x[:, 0]
    x[0, 0, 0, 0] = 1e8
    x[-1, 1, -1, -1] = -1e30  # its square overflows float32
    got = on.run(x, layout=path.arrange, variance_floor=0.0)  # the floor would hide an error
    assert_close(got.y, oracle.formula(x, variance_floor=0.0).y, 2e-5)


def test_first_tiles_may_hold_nothing_but_outliers(on, path):
    x = 1e4 + 0.01 * torch.randn(path.shape)
    x[:2] = 1e8
    got = on.run(x, layout=path.arrange, threshold=1.1, variance_floor=0.0)
    assert_close(got.y, oracle.formula(x, threshold=1.1, variance_floor=0.0).y, 2e-5)


def test_infinity_spoils_only_its_own_channel(on, path):
    x = torch.randn(path.shape)
    want = oracle.formula(x, activation="relu")
    x[-1, 0, 0, 0] = torch.inf
    got = on.run(x, layout=path.arrange, activation="relu")
    assert got.y[:, 0].isnan().all()
    assert (got.layer.running_mean[0], got.layer.running_var[0]) == (0, 1)
    assert_close(got.y[:, 1:], want.y[:, 1:], 2e-5)
    assert_close(got.layer.running_var[1:], oracle.stored_after_one_step(want)[1][1:], 2e-5)


def test_buffers_and_tally_are_updated_once_and_within_their_bounds(on, path):
    x, count = with_tails(*path.shape), path.shape[1]
    want = oracle.formula(x)
    buffers = torch.ones(count + 40, 3, dtype=torch.float64, device=DEVICE)
    tally = torch.ones(3 * count + 40, dtype=torch.float64, device=DEVICE)
    momentum = torch.tensor(0.25, dtype=torch.float64, device=DEVICE)
    steps = torch.tensor(7, device=DEVICE)
    running = Running(buffers[:count, 0], buffers[:count, 2], momentum, steps)
    counts = tally[: 3 * count].view(3, count)
    plain = Settings(4.0, 1e-5, 0.0, 1.0, 0.0, None)
    backend = dispatch._loaded["triton"]
    backend.forward(Inputs(path.arrange(x.to(DEVICE))), plain, running, counts)

    assert_close(running.mean, 0.75 + 0.25 * want.mean, 1e-6)
    assert_close(running.var, 0.75 + 0.25 * want.var, 1e-6)
    assert_close(counts[DROPPED], 2 - want.kept / x[:, 0].numel(), 1e-12)
    assert steps == 8
    assert (counts[STEPS] == 2).all()
    assert (counts[COLLAPSED] == 1).all()
    for untouched in buffers[count:], buffers[:, 1], tally[3 * count :]:
        assert (untouched == 1).all()


def test_each_step_matches_the_reference(on, path):
    backend = dispatch._loaded["triton"]
    x, grad, residual = (path.arrange(with_tails(*path.shape).to(DEVICE)) for _ in range(3))
    weight, bias = torch.randn(2, path.shape[1], device=DEVICE)

    def agreed(step, *arguments):
        got, want = getattr(backend, step)(*arguments), getattr(REFERENCE, step)(*arguments)
        torch.testing.assert_close(got, want, rtol=2e-5, atol=1e-4)
        return want

    stats = agreed("statistics", x, SETTINGS)
    before = stats.clone()
    agreed("apply", Inputs(x, weight, bias, residual), stats, SETTINGS)
    assert torch.equal(stats, before)
    saved = Saved(x, weight, bias, residual, stats)
    sums, g = agreed("backward_sums", grad, saved, SETTINGS)
    agreed("backward_apply", g, saved, sums, SETTINGS._replace(activation=None))


@pytest.mark.parametrize("threshold", [2.0, torch.inf])
def test_synchronised_step_matches_the_reference_in_few_torch_ops(on, path, threshold, monkeypatch):
    x, grad, residual = (path.arrange(with_tails(*path.shape).to(DEVICE)) for _ in range(3))
    weight, bias = torch.randn(2, path.shape[1], device=DEVICE)
    settings = SETTINGS._replace(threshold=threshold)
    # The other ranks: an empty one, and a larger one that makes outliers of all of channel 0.
    other = torch.zeros(3, path.shape[1], dtype=torch.float64, device=DEVICE)
    other[0], other[1, 0], other[2] = 10 * x[:, 0].numel(), 100, 1

    def all_gather(parts, own, group):
        for part, value in zip(parts, (other, own, 0 * other), strict=True):
            part.copy_(value)

    monkeypatch.setattr(dist, "all_gather", all_gather)
    monkeypatch.setattr(dist, "all_reduce", lambda sums, group: sums.mul_(3))
    group = SimpleNamespace(size=lambda: 3)

    def step(backend):
        inputs = Inputs(x, weight, bias, residual)
        y, stats = backend.forward_in_steps(inputs, settings, None, None, group)
        return y, stats, backend.backward_in_steps(grad, Saved(*inputs, stats), settings, group)

    kernels = dispatch._loaded["triton"]
    torch.testing.assert_close(step(kernels), step(REFERENCE), rtol=2e-5, atol=1e-4)

    monkeypatch.setattr("trimnorm.kernels.gpu.backend._launch", lambda *arguments: None)
    for collective in "all_gather", "all_reduce":
        monkeypatch.setattr(dist, collective, lambda *arguments, group: None)
    with Recorder() as seen:
        step(kernels)
    assert len(seen.operations) <= 17


@pytest.mark.skipif(DEVICE == "cuda", reason="only the interpreter lets a test choose the order")
@pytest.mark.parametrize("path", [PATHS["split-planar"]], ids=["split-planar"])
def test_order_of_programs_changes_no_bit(on, path, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    x, grad, residual = (with_tails(*path.shape) for _ in range(3))
    x[:, 0] = 0  # the edge rule then overwrites the bounds that other programs load
    first = on.run(x, grad, residual, activation="relu")
    move_to = builder.set_grid_idx

    def move_to_opposite(*place):
        move_to(*(size - 1 - i for i, size in zip(place, builder.grid_dim, strict=True)))

    monkeypatch.setattr(builder, "set_grid_idx", move_to_opposite)
    second = on.run(x, grad, residual, activation="relu")
    torch.testing.assert_close(
        (second.y, second.grads, second.layer.state_dict()),
        (first.y, first.grads, first.layer.state_dict()),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("bits", [8, 4])
def test_codes_keep_the_masks_and_rebuild_the_output(on, path, bits):
    x = with_tails(*path.shape, share=0.01)
    got = both(on, x, bits, layout=path.arrange, activation="relu")
    rebuilt = got.block.rebuild().cpu()
    assert torch.equal(rebuilt > 0, got.y > 0)
    assert max(error(rebuilt, got.y), got.errors["x"]) < 3 / 2**bits
    assert got.errors["bias"] < 1e-6
