"""Tiny studies for the runner's tests, on the embedded data."""

import json
import textwrap
from pathlib import Path

from rich.console import Console

from trimnorm.study.spec.identity import assign_folders
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source
from trimnorm.study.store.records import load_trial
from trimnorm.study.sweep import Options, run_sweep
from trimnorm.study.training.trial import run_trial

TINY = """
name = "tiny"
seeds = [0]

[data]
name = "fashion-mnist-small"
train_limit = 64
val_limit = 31

[model]
name = "small-cnn"
width = 0.25

[train]
epochs = 2
batch_size = 16

[arms.control]
norm = "stock"
"""

# A model with dropout, which does what the variable FAULT says at one training step.
FAULTY_MODEL = """
import os
import signal

from torch import nn


class Fault(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        action, _, call = os.environ.get("FAULT", "").partition("@")
        if action == "raise-on-rank-1":
            action, call = "raise", call if os.environ["RANK"] == "1" else ""
        if action == "spoil-process" and (len(x) == int(call) or hasattr(Fault, "spoilt")):
            Fault.spoilt = True
            raise RuntimeError("as after a CUDA error")
        if self.training and call == str(self.calls) and action != "spoil-process":
            if action == "raise":
                raise RuntimeError("a planted fault")
            if action == "kill-sweep":
                os.kill(os.getppid(), signal.SIGKILL)
                signal.pause()
            if action == "ctrl-c":
                # Wait for the sweep to pass the request on; a worker does not hear Ctrl-C.
                heard, wake = os.pipe()
                os.set_blocking(wake, False)
                signal.set_wakeup_fd(wake)
                os.killpg(0, signal.SIGINT)
                os.read(heard, 1)
            else:
                os.kill(os.getpid(), getattr(signal, action))
        return x


def without_norms():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


def build(crash=False):
    if crash:
        os.kill(os.getpid(), signal.SIGKILL)
    return nn.Sequential(
        nn.Conv2d(1, 4, 5, stride=4),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        Fault(),
        nn.Dropout(0.2),
        nn.Flatten(),
        nn.Linear(144, 10),
    )
"""
FAULTY = ("model.name=faulty:build", "model.width=")
FILTERED = ("arms.control.norm=filtered", "arms.control.threshold=2")


def write_study(folder: Path, text: str = TINY) -> Path:
    (folder / "faulty.py").write_text(FAULTY_MODEL)
    path = folder / "study.toml"
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def plan(folder: Path, *overrides: str, text: str = TINY):
    return plan_study(read_source(str(write_study(folder, text)), overrides))


def trials(folder: Path, *overrides: str):
    return assign_folders(plan(folder, *overrides)).trials


def train(folder: Path, *overrides: str, out: str = "out"):
    """Run the study's first trial in this process, and return its record."""
    trial = trials(folder, *overrides)[0]
    run_trial(folder / out, trial, device="cpu", threads=1)
    return load_trial(folder / out, trial)


def sweep(folder: Path, *overrides: str, out: str = "out", **options):
    """The exit code, what was printed, and the trials of summary.json."""
    console = Console(record=True, width=200)
    defaults = {"workers": 0, "device": "cpu", "threads": 1}
    code = run_sweep(plan(folder, *overrides), Options(folder / out, **defaults | options), console)
    return code, console.export_text(), summarised(folder / out)


def summarised(out: Path):
    return json.loads((out / "summary.json").read_text())["trials"]
