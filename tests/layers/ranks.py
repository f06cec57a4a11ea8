"""One of three ranks for `test_sync`: runs every scenario and saves what it found."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

import trimnorm
from tests.kernels.gpu import interpreter
from tests.kernels.harness import channels_last, with_tails

RANKS = 3
FUSED = {"activation": "relu", "target_mean": 0.5, "target_std": 2.0, "momentum": None}
# Samples on each rank, the shape of one, and the layer's keywords.
SCENARIOS = {
    "uneven": ((1, 3, 8), (4, 5, 5), {}),
    "one value each": ((1, 1, 1), (4,), {"threshold": 1.3}),
    "an empty rank": ((5, 0, 7), (4, 3, 3), FUSED),
    "channels last": ((4, 2, 6), (4, 3, 3), {"activation": "silu", "variance_floor": 0.7}),
    "outliers on one rank": ((30, 30, 2), (4, 2), {"threshold": 3.0}),
    "far from zero": ((4, 4, 4), (4, 5), {}),
    "no filtering": ((1, 3, 8), (4, 5), {"threshold": None}),
    "an inf on one rank": ((4, 4, 4), (4, 5), {}),
    "all empty": ((0, 0, 0), (4, 5), {}),
}
BACKENDS = ["reference", "torch", "numba", "triton"]
DEVICES = {"triton": "cuda" if torch.cuda.is_available() else "cpu"}


def joined_batch(name):
    """x, the output's gradient, and a residual."""
    sizes, shape, _ = SCENARIOS[name]
    torch.manual_seed(0)
    x, grad, residual = (with_tails(sum(sizes), *shape) for _ in range(3))
    if name == "outliers on one rank":
        x[-2:] += 1e6
    if name == "far from zero":
        x = 1e4 + 0.01 * x
    if name == "an inf on one rank":
        x[5, 1, 2] = torch.inf
    return [channels_last(t) if name == "channels last" else t for t in (x, grad, residual)]


def train_step(layer, x, grad, residual, collectives=()):
    x, residual = (t.detach().to(layer.weight).requires_grad_() for t in (x, residual))
    y = layer(x, residual=residual)
    in_forward = len(collectives)
    y.backward(grad.to(y))
    found = {"y": y, "x": x.grad, "residual": residual.grad, **layer.state_dict()}
    found |= {"weight": layer.weight.grad, "bias": layer.bias.grad}
    return {k: v.detach().cpu() for k, v in found.items()}, (
        in_forward,
        len(collectives) - in_forward,
    )


def small_model(norm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), norm(4, activation="relu"))


def main(rank, folder):
    torch.set_num_threads(1)
    interpreter.use_unless_there_is_a_gpu()
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=5), RANKS, rank)
    collectives = []
    for name in "all_gather", "all_reduce", "broadcast", "all_gather_into_tensor":
        real = getattr(dist, name)
        setattr(dist, name, lambda *a, real=real, **k: collectives.append(1) or real(*a, **k))

    def run(layer, name):
        collectives.clear()
        own = (t.split(SCENARIOS[name][0])[rank] for t in joined_batch(name))
        return train_step(layer, *own, collectives)

    found, sync = {}, trimnorm.SyncFilteredBatchNorm
    for backend in BACKENDS:
        for name, (_, _, keywords) in SCENARIOS.items():
            with trimnorm.backend(backend):
                found[backend, name] = run(sync(4, device=DEVICES.get(backend), **keywords), name)
    found["eval"] = run(sync(4).eval(), "uneven")
    found["compiled"] = run(torch.compile(sync(4), fullgraph=True, backend="aot_eager"), "uneven")
    groups = [dist.new_group([0, 1]), dist.new_group([2])]
    found["groups"] = run(sync(4, process_group=groups[rank // 2]), "uneven")

    model = nn.parallel.DistributedDataParallel(small_model(sync))
    x, grad, _ = (t.chunk(RANKS)[rank] for t in joined_batch("uneven"))
    model(x).backward(grad * RANKS)
    found["ddp"] = [parameter.grad for parameter in model.parameters()]
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()
