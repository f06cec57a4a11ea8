import pytest
import torch
from torch.optim import lr_scheduler

from trimnorm.study.schema import TrainConfig
from trimnorm.study.training.optimizers import lr_factor

TORCH_SCHEDULES = {
    "constant": lambda optimizer: lr_scheduler.ConstantLR(optimizer, factor=1.0),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 20),
    "step": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [10, 15]),
}


@pytest.mark.parametrize("schedule", TORCH_SCHEDULES)
def test_a_schedule_matches_torch_s(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = TORCH_SCHEDULES[schedule](optimizer)
    for step in range(20):
        expected = scheduler.get_last_lr()[0]
        assert lr_factor(TrainConfig(schedule=schedule), step, 20) == pytest.approx(expected)
        optimizer.step()
        scheduler.step()


def test_warm_up_rises_to_the_peak_before_the_schedule_starts():
    train = TrainConfig(schedule="linear", warmup_steps=4)
    assert [lr_factor(train, step, 6) for step in range(6)] == [0.25, 0.5, 0.75, 1, 1, 0.5]


@pytest.mark.parametrize(
    ("epochs", "steps", "total"), [(None, None, 10), (3, None, 30), (None, 7, 7), (3, 99, 30)]
)
def test_training_ends_at_the_first_limit(epochs, steps, total):
    assert TrainConfig(epochs=epochs, steps=steps).total_steps(steps_per_epoch=10) == total
