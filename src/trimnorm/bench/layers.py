"""One layer's forward plus backward, beside its peers."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from trimnorm.bench import cases, memory, peers, timing
from trimnorm.bench.cases import LAYOUTS, Case, Shape
from trimnorm.bench.peers import COMPILED_STOCK, FORMULA, STOCK
from trimnorm.bench.records import Row, Setup, Table
from trimnorm.bench.timing import OURS
from trimnorm.common.memory import peak_bytes
from trimnorm.kernels import dispatch


def plain(setup: Setup) -> Iterator[Table]:
    """The batch norm alone, on large and on small inputs."""
    for layout in LAYOUTS:
        case = Case(layout, cases.dtypes(setup)[0])
        yield from _resnet50(setup, case)
        shapes = [shape for shape in cases.SMALL if len(shape) == 4 or layout == "NCHW"]
        yield from _tables("Small layers", shapes, setup, case, [STOCK])


def fused(setup: Setup) -> Iterator[Table]:
    """With the activation, and the residual sum, in the same kernel."""
    for operation in "norm + ReLU", "norm + residual + ReLU":
        for layout in LAYOUTS:
            yield from _resnet50(setup, Case(layout, cases.dtypes(setup)[0], operation))


def unfiltered(setup: Setup) -> Iterator[Table]:
    """With threshold=None, which gives the stock layer's results."""
    for operation in "norm", "norm + ReLU":
        for layout in LAYOUTS:
            yield from _resnet50(
                setup, Case(layout, cases.dtypes(setup)[0], operation, threshold=None)
            )


def group(setup: Setup) -> Iterator[Table]:
    """The group norm, with and without its filter."""
    for threshold in 4.0, None:
        for layout in LAYOUTS:
            case = Case(layout, cases.dtypes(setup)[0], "group norm", threshold=threshold)
            yield from _resnet50(setup, case)


def plain_torch(setup: Setup) -> Iterator[Table]:
    """What the method costs without kernels: as a formula, and on the portable backend."""
    shapes = cases.stage_ends(setup.batch)
    for layout in LAYOUTS:
        case = Case(layout, cases.dtypes(setup)[0])
        yield from _tables("ResNet-50's stages", shapes, setup, case, [FORMULA])
        with dispatch.backend("torch"):
            case = dataclasses.replace(case, backend="torch")
            tables = list(_tables("ResNet-50's stages", shapes, setup, case, [STOCK]))
        yield from tables


def compiled(setup: Setup) -> Iterator[Table]:
    """Against the compiled stock layer.

    There is no ReLU, since Inductor saves its mask as bools. A CPU converts those one by one, which
    takes several times as long as the norm.
    """
    shapes = cases.stage_ends(setup.batch)
    for layout in LAYOUTS:
        case = Case(layout, cases.dtypes(setup)[0])
        yield from _tables("ResNet-50's stages", shapes, setup, case, [COMPILED_STOCK])


def other_inputs(setup: Setup) -> Iterator[Table]:
    """A detector's shapes, input without tails, and the other dtypes."""
    usual, *others = cases.dtypes(setup)
    for layout in LAYOUTS:
        yield from _tables("Detection shapes", cases.DETECTION, setup, Case(layout, usual), [STOCK])
        yield from _resnet50(setup, Case(layout, usual, tails=False))
        for dtype in others:
            yield from _resnet50(setup, Case(layout, dtype))
            if setup.device.type == "cuda" and dtype == torch.bfloat16:  # stock has no cuDNN here
                yield from _resnet50(setup, Case(layout, dtype, "norm + ReLU"))


def growth(setup: Setup) -> Iterator[Table]:
    """One shape at the batch size and at ten times that."""
    for layout in LAYOUTS:
        case = Case(layout, cases.dtypes(setup)[0])
        shapes = [(factor * setup.batch, 128, 28, 28) for factor in (1, 10)]
        rows = [measure(shape, setup, case, [STOCK]) for shape in shapes]
        times = [row.ms.median for row in rows if row.ms]
        for row, ms in zip(rows, times, strict=True):
            row.figures["growth"] = ms / times[0]
        yield Table(f"Ten times the batch: {case}", rows)


def measure(
    shape: Shape, setup: Setup, case: Case, against: Sequence[str], graph: bool = False
) -> Row:
    """Time our layer and the named peers on one shape. Beside stock, measure memory too."""
    if COMPILED_STOCK in against:
        torch.compiler.reset()  # or the shapes would pass the limit on recompiling
    x = case.input(shape, setup.device).requires_grad_()
    grad, copy = torch.randn_like(x), torch.empty_like(x)
    inputs = [x, torch.randn_like(x).requires_grad_()] if "residual" in case.operation else [x]
    modules = {name: peers.build(name, case, shape, setup.device) for name in [OURS, *against]}
    runs = {name: step(module, inputs, grad) for name, module in modules.items()}
    timed: dict[str, timing.Work] = {**runs, "copy": functools.partial(copy.copy_, grad)}
    if graph:
        timed = {name: timing.graphed(work) for name, work in timed.items()}

    times = timing.interleaved(timed, setup)
    copy_time = statistics.median(times.pop("copy"))
    row = timing.row_of("×".join(map(str, shape)), times)
    if STOCK in against:
        pair = OURS, STOCK
        saved = [memory.saved_bytes(functools.partial(modules[name], *inputs)) for name in pair]
        peak = [peak_bytes(runs[name], setup.device) for name in pair]
        row.figures = {"saved memory": saved[0] / saved[1], "peak memory": peak[0] / peak[1]}
        # No kernel can do with fewer passes over a tensor than these. A copy makes two.
        passes = 5 if len(inputs) == 1 else 8
        row.figures["bandwidth"] = (passes / statistics.median(times[OURS])) / (2 / copy_time)
    return row


def step(module: nn.Module, inputs: list[Tensor], grad: Tensor) -> timing.Work:
    """One forward and backward pass, which leaves no `.grad` to add to."""
    wanted = [*inputs, *module.parameters()]
    return lambda: torch.autograd.grad(module(*inputs), wanted, grad)


def _resnet50(setup: Setup, case: Case) -> Iterator[Table]:
    return _tables("ResNet-50 shapes", cases.resnet50(setup.batch), setup, case, [STOCK])


def _tables(
    name: str, shapes: Sequence[Shape], setup: Setup, case: Case, against: Sequence[str]
) -> Iterator[Table]:
    yield Table(f"{name}: {case}", [measure(shape, setup, case, against) for shape in shapes])
    if setup.device.type == "cuda":
        rows = [measure(shape, setup, case, against, graph=True) for shape in shapes]
        yield Table(f"{name}: {case}, in a CUDA graph", rows)
