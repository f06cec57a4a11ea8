import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from trimnorm.bench import runner, timing
from trimnorm.bench.records import Setup


def test_the_trial_and_the_bare_loop_take_the_same_steps(monkeypatch):
    def count_steps(work, repeats, device):
        steps = []
        with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
            work()
        return len(steps)

    monkeypatch.setattr(timing, "_seconds", count_steps)
    (table,) = runner.overhead(Setup(torch.device("cpu"), rounds=2, batch=2), samples=70)
    assert table.rows[0].ratios["bare loop"].median == 1
