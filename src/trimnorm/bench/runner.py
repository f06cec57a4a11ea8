"""What a study's trial costs beyond the training itself."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.datasets import Batch, DataConfig, DataInfo, load_data
from trimnorm.models import ModelConfig, build_model
from trimnorm.study.identity import assign_folders
from trimnorm.study.plan import plan_study
from trimnorm.study.records import Trial, load_trial
from trimnorm.study.source import Source
from trimnorm.study.trial import run_trial

BATCH_SIZE = 64
LR = 0.05


def runner_time_ratio(
    device: str = "cpu", *, rounds: int = 5, epochs: int = 2, samples: int = 5000
) -> float:
    """A whole trial's time over a bare loop's: the median of `rounds` interleaved pairs.

    Both build the small CNN with stock norms, train it and evaluate it after each epoch. The bare
    loop indexes ready float tensors. The trial also pays for its lock, its records, batching from
    bytes, deterministic mode, logging and a checkpoint per epoch. Starting a process is not timed.
    """
    table = {
        "name": "fashion-mnist-small",
        "augment": False,
        "train_limit": samples,
        "val_limit": samples // 5,
    }
    trial = _plan_trial(table, epochs)
    data = load_data(DataConfig(**trial.config["data"]), Path.cwd(), device)
    train = next(data.train_batches(data.info.train_size, seed=0, epoch=0))
    val = next(data.val_batches(data.info.val_size))

    def bare() -> None:
        _bare_loop(data.info, train, val, epochs)

    def runner() -> None:
        with tempfile.TemporaryDirectory() as folder:
            if run_trial(Path(folder), trial, device=device) != "finished":
                raise RuntimeError(f"the trial failed: {load_trial(Path(folder), trial).error}")

    ratios = []
    for number in range(rounds + 1):
        order = (bare, runner) if number % 2 else (runner, bare)
        seconds = {work: _seconds(work) for work in order}
        ratios.append(seconds[runner] / seconds[bare])
    return statistics.median(ratios[1:])  # the first round pays for imports and cold caches


def _plan_trial(data: dict[str, object], epochs: int) -> Trial:
    tables = {
        "data": data,
        "train": {"epochs": epochs, "batch_size": BATCH_SIZE, "lr": LR, "schedule": "constant"},
        "arms": {"control": {"norm": "stock"}},
    }
    return assign_folders(plan_study(Source("bench", Path.cwd(), tables))).trials[0]


def _bare_loop(info: DataInfo, train: Batch, val: Batch, epochs: int) -> list[list[float]]:
    device = train.inputs.device
    model = build_model(ModelConfig(), info, Path.cwd()).to(device)
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum=0.9)
    results = []
    for _ in range(epochs):
        model.train()
        order = torch.randperm(train.size, device=device)
        for rows in order[: train.size - train.size % BATCH_SIZE].split(BATCH_SIZE):
            loss = F.cross_entropy(model(train.inputs[rows]), train.targets[rows])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            logits = torch.cat([model(inputs) for inputs in val.inputs.split(BATCH_SIZE)])
        results.append(_loss_and_accuracy(logits, val.targets))
    return results


def _loss_and_accuracy(logits: Tensor, targets: Tensor) -> list[float]:
    accuracy = (logits.argmax(1) == targets).float().mean()
    return [F.cross_entropy(logits, targets).item(), accuracy.item()]


def _seconds(work: Callable[[], None]) -> float:
    """Both kinds of work end by reading their metrics, which waits for a GPU."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
