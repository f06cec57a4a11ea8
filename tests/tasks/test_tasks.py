from pathlib import Path

import pytest
import torch
from torch import nn

from trimnorm.common.replica import Replica
from trimnorm.datasets import Batch, Data, DataConfig, DataInfo
from trimnorm.models import ModelConfig
from trimnorm.tasks import TASKS, Classification, Detection, Regression, build_task, task_of_results
from trimnorm.tasks.metrics import VAL_LOSS

CPU = Replica(torch.device("cpu"))


def own_task(targets, loss):
    info = DataInfo("classification", None, (2,), 3, 3)
    data = Data(info, None, None, DataConfig(), own_targets=targets)
    return build_task(ModelConfig(loss=loss), data, Path())


def test_labels_make_a_classification_even_with_a_loss_of_one_s_own():
    batch = Batch(torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]]), torch.tensor([0, 0, 1, 0]))
    task = own_task(batch.targets, "torch.nn:CrossEntropyLoss")
    metrics = {m.key: value for m, value in task.evaluate(nn.Identity(), [batch], CPU).items()}
    assert isinstance(task, Classification)
    assert (metrics["top1"], metrics["top5"]) == (75, 100)


def test_a_regression_is_scored_by_its_loss_over_samples_not_batches():
    batches = [Batch(torch.zeros(n, 2), torch.full((n, 2), y)) for n, y in [(3, 1.0), (1, 5.0)]]
    task = own_task(batches[0].targets, "torch.nn:L1Loss")
    assert isinstance(task, Regression)
    assert task.evaluate(nn.Identity(), batches, CPU) == {VAL_LOSS: 2}


@pytest.mark.parametrize("task", TASKS)
def test_a_task_s_results_are_reported_with_its_own_metrics(task):
    found = task_of_results([metric.key for metric in task.metrics])
    assert (found.reported(), found.deciding) == (task.reported(), task.deciding)
    assert set(task.deciding) <= set(task.metrics)


def test_without_results_the_model_s_name_tells_the_task():
    assert task_of_results([], ["mask-rcnn-slim"]) is Detection
    assert task_of_results([], ["small-cnn"]) is Classification
