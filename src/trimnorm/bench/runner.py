"""What a study's trial costs beyond the training itself."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from trimnorm.bench import timing
from trimnorm.bench.records import Setup, Table
from trimnorm.datasets import Batch, DataInfo, load_data
from trimnorm.models import ModelConfig, build_model
from trimnorm.study.spec.identity import assign_folders
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import Source
from trimnorm.study.store.records import Trial, load_trial
from trimnorm.study.training.runtime import repeatable
from trimnorm.study.training.trial import run_trial

BATCH_SIZE = 64
LR = 0.05


def overhead(setup: Setup, *, epochs: int = 2, samples: int = 5000) -> Iterator[Table]:
    """A whole trial against a bare loop. Starting a worker process is not timed.

    Both build the small CNN with stock norms, train it and evaluate it after each epoch, with the
    same deterministic kernels. The bare loop indexes ready float tensors. The trial also pays for
    its lock, its records, batching from bytes, seeding, logging and a checkpoint per epoch.
    """
    limits = {"train_limit": samples, "val_limit": samples // 5}
    trial = _plan_trial({"name": "fashion-mnist-small", "augment": False, **limits}, epochs)
    data = load_data(trial.config.data, Path.cwd(), setup.device)
    train = next(data.train_batches(data.info.train_size, seed=0, epoch=0))
    val = next(data.val_batches(data.info.val_size))

    def bare() -> None:
        with repeatable(setup.device, threads=None, tf32=False):
            _bare_loop(data.info, train, val, epochs)

    def runner() -> None:
        with tempfile.TemporaryDirectory() as folder:
            if run_trial(Path(folder), trial, device=str(setup.device)) != "finished":
                raise RuntimeError(f"the trial failed: {load_trial(Path(folder), trial).error}")

    times = timing.interleaved({timing.OURS: runner, "bare loop": bare}, setup)
    row = timing.row_of(f"small-cnn, {epochs} epochs", times)
    yield Table(f"A study's trial: {samples} images, batch {BATCH_SIZE}", [row])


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
