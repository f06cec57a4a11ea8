"""The benchmark measures the right things. How fast they are is not tested."""

import json
import math
import platform
import re
import subprocess
import sys

import pytest
import torch
from rich.console import Console

from tests.kernels import oracle
from tests.kernels.harness import assert_close
from trimnorm.bench import cases, layers, peers, suite, tables, timing
from trimnorm.bench.records import Row, Setup, Table
from trimnorm.cli import bench
from trimnorm.common.memory import peak_bytes

GLIBC = platform.libc_ver()[0] == "glibc"
CPU = torch.device("cpu")
CASE = cases.Case("NCHW", torch.float32, "norm + residual + ReLU")


def test_shapes_are_those_of_resnet50():
    import torchvision

    seen = set()
    with torch.device("meta"):
        model = torchvision.models.resnet50()
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.register_forward_pre_hook(lambda _, args: seen.add(tuple(args[0].shape)))
        model(torch.empty(32, 3, 224, 224))
    assert sorted(seen) == sorted(cases.resnet50(32))


def test_half_a_percent_of_the_input_lies_beyond_the_threshold():
    x = CASE.input((100, 1, 100, 100), CPU)
    assert (x.abs() > 4 * x.std()).float().mean() == pytest.approx(0.005, abs=0.0005)


@pytest.mark.parametrize(("name", "threshold"), [("ours", 4), ("formula", 4), ("stock", None)])
def test_each_contender_does_the_work_it_is_named_for(name, threshold):
    x, residual = CASE.input((8, 3, 9, 9), CPU), torch.randn(8, 3, 9, 9)
    want = oracle.formula(x, residual=residual, threshold=threshold, activation="relu")
    assert_close(peers.build(name, CASE, x.shape, CPU)(x, residual), want.y, 1e-5)


@pytest.mark.parametrize(
    ("operation", "shape"), [("norm", (40, 3)), ("group norm", (2, 64, 5, 5))], ids=str
)
def test_ours_and_stock_agree_where_nothing_is_filtered(operation, shape):
    case, x = cases.Case("channels-last", torch.float32, operation), torch.rand(shape)
    ours, stock = (peers.build(name, case, shape, CPU) for name in ("ours", "stock"))
    assert_close(ours(x), stock(x).detach(), 1e-5)


def test_unfiltered_case_gives_the_stock_results():
    case = cases.Case("NCHW", torch.float32, "norm + ReLU", threshold=None)
    x = case.input((8, 3, 19, 19), CPU)
    ours, stock = (peers.build(name, case, x.shape, CPU) for name in ("ours", "stock"))
    assert_close(ours(x), stock(x).detach(), 1e-5)


def test_help_names_every_part():
    assert {*suite.PARTS, *suite.SETS} <= set(re.findall(r"[\w-]+", bench._PARTS))


def test_row_without_a_time_or_a_figure_is_shown_and_stored(capsys):
    tables.show(Console(), Table("Memory", [Row("8 bits", None, figures={"kept": math.nan})]))
    assert capsys.readouterr().out.split()[-3:] == ["8", "bits", "–"]
    assert json.loads(suite._as_json({}, [{"kept": math.nan}]))["tables"] == [{"kept": None}]


def test_ratios_are_paired_by_round():
    row = timing.row_of("case", {"ours": [1, 20, 3], "peer": [2, 40, 12]})
    assert (row.ms.median, row.ratios["peer"]) == (3000, (0.5, 0.375, 0.5))


def test_peak_counts_what_is_alive_at_once():
    assert peak_bytes(lambda: torch.ones(1000).exp().exp().exp(), CPU) == 8000


def test_saved_memory_is_within_five_percent_of_stock_on_the_smallest_maps():
    case = cases.Case("NCHW", torch.float32)
    row = layers.measure((32, 16, 7, 7), Setup(CPU, 2, 32), case, ["stock"])
    assert 1 <= row.figures["saved memory"] <= 1.05


@pytest.mark.slow
def test_command_writes_json_without_pydantic(tmp_path):
    code = (
        "import sys; sys.modules['pydantic'] = None; from trimnorm.bench import cases;"
        "cases.SMALL[1:], cases._RESNET50[:-2] = [], []; from trimnorm.cli import main; main()"
    )
    options = ["--device", "cpu", "--rounds", "2", "--batch", "1", "--json", tmp_path / "out.json"]
    printed = subprocess.check_output([sys.executable, "-c", code, "bench", *options], text=True)
    found = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert [set(table["geometric_means"]) for table in found] == [{"stock"}] * 4
    assert all(table["title"] in printed for table in found)
    assert ("Without page faults" in printed) == GLIBC


REFILL = """
import resource
from trimnorm.bench import allocator

def faults_of_a_large_buffer():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    bytearray(64 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

assert allocator.keep_freed_memory()
first, second = faults_of_a_large_buffer(), faults_of_a_large_buffer()
assert second < first / 10, (first, second)
"""


@pytest.mark.slow
@pytest.mark.skipif(not GLIBC, reason="only glibc has mallopt")
def test_freed_memory_is_used_again_without_page_faults():
    subprocess.run([sys.executable, "-c", REFILL], check=True)


@pytest.mark.parametrize(
    ("parts", "device", "name", "message"),
    [
        (["layer"], "cpu", "out.json", "no part 'layer'"),
        ([], "gpu", "out.json", "auto, cpu, cuda"),
        ([], "cpu", "missing/out.json", "cannot write"),
    ],
)
def test_mistake_is_refused_before_any_timing(parts, device, name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        suite.run(parts, device, 2, 1, tmp_path / name)
