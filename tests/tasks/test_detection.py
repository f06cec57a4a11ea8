import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.datasets.files import write_coco
from tests.processes import run_ranks
from trimnorm.common.replica import Replica
from trimnorm.datasets import DataConfig, load_data
from trimnorm.models import ModelConfig
from trimnorm.tasks import build_task

CONFIG = DataConfig(path=".", workers=0)


class RedFinder(nn.Module):
    """Finds the test images' rectangles up to a height, and may return only part of each mask."""

    def __init__(self, tallest=48, mask_columns=64):
        super().__init__()
        self.tallest, self.mask_columns = tallest, mask_columns

    def forward(self, images):
        assert not self.training
        return [self.find(image[0]) for image in images]

    def find(self, red):
        rows, columns = red.any(1).nonzero(), red.any(0).nonzero()
        count = int(0 < len(rows) <= self.tallest)
        box = [columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if count else []
        return {
            "boxes": torch.tensor(box).reshape(count, 4).float(),
            "masks": (red * (red.cumsum(1) <= self.mask_columns)).expand(count, 1, -1, -1),
            "labels": torch.full([count], 1 if len(rows) in (12, 20) else 2),
            "scores": torch.ones(count),
        }


def evaluate_detection(model, data, batch_size, **ranks):
    batches, replica = data.val_batches(batch_size, **ranks), Replica(torch.device("cpu"), **ranks)
    metrics = build_task(ModelConfig(), data, Path()).evaluate(model.eval(), batches, replica)
    return {metric.key: value for metric, value in metrics.items()}


@pytest.fixture
def data(tmp_path):
    write_coco(tmp_path)
    return load_data(CONFIG, tmp_path)


@pytest.mark.parametrize(
    ("finder", "expected"),
    [
        (RedFinder(), [100, 100, 100, 100]),
        (RedFinder(tallest=0), [0, 0, 0, 0]),
        # Half of each class: precision 1 at 51 of the 101 levels of recall.
        (RedFinder(tallest=16), [100 * 51 / 101] * 4),
        # Masks overlap by 11/20, which passes 2 of the 10 thresholds.
        (RedFinder(mask_columns=11), [100, 100, 20, 100]),
    ],
)
def test_average_precisions_are_those_worked_out_on_paper(data, finder, expected, capsys):
    metrics = evaluate_detection(finder, data, batch_size=2)
    assert list(metrics) == ["box_ap", "box_ap50", "seg_ap", "seg_ap50"]
    assert list(metrics.values()) == pytest.approx(expected)
    assert capsys.readouterr().out == ""


def test_a_metric_of_one_s_own_gets_the_detections_and_the_annotations(data, tmp_path):
    recall = "def recall(found, truth): return len(found) / len(truth['annotations'])"
    (tmp_path / "counts.py").write_text(recall)
    task = build_task(ModelConfig(), data, tmp_path, {"recall": "counts:recall"})
    cpu = Replica(torch.device("cpu"))
    task.evaluate(RedFinder(tallest=16).eval(), data.val_batches(2), cpu)
    assert task.own.take(cpu) == {"recall": 2 / 5}  # of four rectangles and a crowd region


def evaluate_on_rank(rank, root):
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
    data = load_data(CONFIG, root)
    metrics = evaluate_detection(RedFinder(), data, 2, rank=rank, world_size=2)
    (root / f"{rank}.json").write_text(json.dumps(metrics))
    dist.destroy_process_group()


@pytest.mark.slow
def test_every_rank_gets_the_result_of_the_whole_set(data, tmp_path):
    run_ranks(evaluate_on_rank, 2, tmp_path)
    for rank in range(2):
        metrics = json.loads((tmp_path / f"{rank}.json").read_text())
        assert metrics == evaluate_detection(RedFinder(), data, 2)
