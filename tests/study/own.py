"""A small study of a user's own data, model, norm and metrics."""

import sys
import textwrap
from unittest.mock import patch

from rich.console import Console

from trimnorm.study.reporting.results import Summary
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source
from trimnorm.study.store.records import load_study
from trimnorm.study.sweep import Options, run_sweep

PARTS = """
import torch
from torch import nn
from torch.utils.data import TensorDataset


def data():
    x = torch.randn(87, 4, generator=torch.Generator().manual_seed(0))
    y = x.sum(1, keepdim=True)
    return TensorDataset(x[:64], y[:64]), TensorDataset(x[64:], y[64:])


def network(hidden=8, outputs=1):
    return nn.Sequential(
        nn.Linear(4, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, outputs)
    )
"""
NORM = """
from torch import nn


def layer(stock, eps=1e-5):
    return nn.LayerNorm(stock.num_features, eps)
"""
METRIC = """
def worst(outputs, targets):
    return (outputs - targets).abs().max()
"""
STUDY = """
[data]
name = "parts:data"

[model]
name = "parts:network"
loss = "torch.nn.functional:mse_loss"

[train]
epochs = 2
batch_size = 16

[arms.control]
norm = "stock"
"""
WORST = "metrics.worst={function = 'metric:worst', higher_is_better = false}"
MINE = "arms.mine.norm=norm:layer"


def write(folder, **modules):
    """Keywords replace a module's text, as between two runs of the command."""
    if modules:
        restart(folder)
    for name, text in ({"parts": PARTS, "norm": NORM, "metric": METRIC} | modules).items():
        if name in modules or not (folder / f"{name}.py").exists():
            (folder / f"{name}.py").write_text(textwrap.dedent(text))
    (folder / "own.toml").write_text(STUDY)
    return folder / "own.toml"


def restart(folder):
    """Forget the study's modules, and any other test's of those names, as a new process has."""
    names = {path.stem for path in folder.iterdir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in names]:
        del sys.modules[name]


def plan(folder, *overrides, **modules):
    return plan_study(read_source(str(write(folder, **modules)), overrides))


def sweep(folder, *overrides, tensorboard=False, **modules):
    """What was printed, and the trials' records."""
    console = Console(record=True, width=200)
    options = Options(folder / "out", workers=0, device="cpu", threads=1, tensorboard=tensorboard)
    with without_report():
        run_sweep(plan(folder, *overrides, **modules), options, console)
    return console.export_text(), load_study(folder / "out").trials


def without_report():
    """Drawing it takes far longer than these trials do."""
    return patch("trimnorm.study.sweep.write_outputs", lambda out: Summary(load_study(out)))


def assert_untrained(folder):
    assert not list(folder.glob("out/*/checkpoint.pt"))
