import torch

from trimnorm.bench import timing
from trimnorm.bench.inspector import inspection_row, watching_row
from trimnorm.bench.records import Setup

SETUP = Setup(torch.device("cpu"), rounds=2, batch=2)
MODEL = "shufflenet_v2_x0_5"


def pretend(monkeypatch, *seconds):
    """Run each piece of work once, and report these times over and over."""

    def interleaved(runs, setup):
        for work in runs.values():
            work()
        return {run: [each] * setup.rounds for run, each in zip(runs, seconds, strict=True)}

    monkeypatch.setattr(timing, "interleaved", interleaved)


def test_an_inspection_is_compared_with_the_forward_pass(monkeypatch):
    pretend(monkeypatch, 5, 2)
    assert inspection_row(MODEL, SETUP, size=32).ratios["forward pass"].median == 2.5


def test_the_rare_full_step_counts_towards_the_cost_of_watching(monkeypatch):
    pretend(monkeypatch, 1, 3, 1)
    assert watching_row(MODEL, SETUP, size=32, every=4).ratios["plain training"].median == 1.5
