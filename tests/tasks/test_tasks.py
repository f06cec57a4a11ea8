from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from trimnorm.common.replica import Replica
from trimnorm.datasets import Batch, Data, DataConfig, DataInfo
from trimnorm.models import ModelConfig
from trimnorm.tasks import Classification, Detection, Regression, build_task, task_of_results
from trimnorm.tasks.metrics import VAL_LOSS
from trimnorm.tasks.residuals import MAE, R2, Residuals

CPU = Replica(torch.device("cpu"))


def own_task(targets, loss):
    info = DataInfo("classification", None, (2,), 3, 3)
    data = Data(info, None, None, DataConfig(), example=Batch(None, targets))
    return build_task(ModelConfig(loss=loss), data, Path())


def test_labels_make_a_classification_even_with_a_loss_of_one_s_own():
    batch = Batch(torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]]), torch.tensor([0, 0, 1, 0]))
    task = own_task(batch.targets, "torch.nn:CrossEntropyLoss")
    metrics = {m.key: value for m, value in task.evaluate(nn.Identity(), [batch], CPU).items()}
    assert type(task) is Classification
    assert (metrics["top1"], metrics["top5"]) == (75, 100)


def test_a_regression_is_scored_by_its_loss_over_samples_not_batches():
    batches = [Batch(torch.zeros(n, 2), torch.full((n, 2), y)) for n, y in [(3, 1.0), (1, 5.0)]]
    task = own_task(batches[0].targets[:1], "torch.nn:L1Loss")
    assert isinstance(task, Regression)
    expected = {VAL_LOSS: 2, MAE: 2, R2: 100 * (1 - 28 / 12)}
    assert task.evaluate(nn.Identity(), batches, CPU) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 2)])
def test_mae_and_r2_are_those_of_all_ranks_samples_even_far_from_zero(shape):
    torch.manual_seed(0)
    targets = 1e9 + torch.arange(10.0).view(-1, *[1] * len(shape)) * torch.rand(10, *shape)
    targets = targets.double() + torch.randn(10, *shape)
    outputs = targets + 0.5 * torch.randn(10, *shape)
    ranks = [Residuals(targets[:1]) for _ in range(3)]  # the last gets no batch
    for rank, rows in (0, slice(0, 1)), (0, slice(1, 4)), (1, slice(4, 10)):
        ranks[rank].add(outputs[rows], targets[rows])
    together = SimpleNamespace(total=lambda _: sum(rank.sums for rank in ranks))
    errors = outputs - targets
    r2 = 1 - errors.square().sum() / (targets - targets.mean(0)).square().sum()
    expected = {MAE: errors.abs().mean().item(), R2: 100 * r2.item()}
    assert ranks[2].metrics(together) == pytest.approx(expected)


def test_the_loss_leaves_out_the_rows_that_a_filter_drops():
    batch = Batch(torch.zeros(3), torch.tensor([1, torch.nan, 3]))
    task = own_task(batch.targets, "torch.nn:L1Loss")
    assert task.loss(nn.Identity(), batch, lambda o, t: (o[t.isfinite()], t[t.isfinite()])) == 2


def test_outputs_of_another_shape_than_the_targets_get_only_their_loss():
    task = own_task(torch.ones(1), "torch.nn:L1Loss")
    task.criterion = lambda outputs, targets: outputs.mean()
    batch = Batch(torch.ones(4, 2), torch.arange(4.0))
    assert task.evaluate(nn.Identity(), [batch], CPU) == {VAL_LOSS: 1}


@pytest.mark.parametrize("task", [Detection, Classification, Regression])
def test_a_task_s_results_are_reported_with_its_own_metrics(task):
    found = task_of_results([metric.key for metric in task.metrics])
    assert (found.reported(), found.deciding) == (task.reported(), task.deciding)
    assert set(task.deciding) <= set(task.metrics)


def test_without_results_the_model_s_name_tells_the_task():
    assert task_of_results([], ["mask-rcnn-slim"]) is Detection
    assert task_of_results([], ["small-cnn"]) is Classification
