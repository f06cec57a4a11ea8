"""One batch has its inputs × 255, which only the norm's statistics show."""

import socket

import pytest
import torch
import torch.distributed as dist
from torch import nn

import trimnorm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1))


def batches(bad=True):
    x = torch.randn(20, 16, 4)
    x[17] *= 255 if bad else 1
    return x


def test_lightning_with_accumulation(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, x):
            return self.net(x).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            self.steps = trimnorm.StepGuard(self, optimizer)
            return optimizer

    module = Module()
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        barebones=True,
        default_root_dir=tmp_path,
    ).fit(module, torch.utils.data.DataLoader(batches(), batch_size=None))
    assert "step 9 skipped: the batch's variance" in str(module.steps)
    assert module.net[1].num_batches_tracked == 18
    assert module.net[1].running_var.max() < 2


def test_hugging_face_trainer(tmp_path):
    import transformers

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x):
            return {"loss": self.net(x).square().mean()}

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"x": row} for row in batches().flatten(0, 1))

    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    steps = trimnorm.StepGuard(model, optimizer)
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=20,
        per_device_train_batch_size=16,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
    )
    transformers.Trainer(
        model, arguments, train_dataset=Rows(), optimizers=(optimizer, None)
    ).train()
    assert "step 18 skipped: the batch's variance" in str(steps)
    assert model.net[1].running_var.max() < 2


def _train_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    steps = trimnorm.StepGuard(model, optimizer)
    torch.manual_seed(rank)
    for x in batches(bad=rank == 1):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    torch.save((str(steps), list(model.parameters())), folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_all_ranks_skip_the_batch_that_is_bad_on_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    torch.multiprocessing.spawn(_train_rank, (tmp_path,), nprocs=2)
    (told, weights), (other_told, other_weights) = (
        torch.load(tmp_path / f"{r}.pt") for r in (0, 1)
    )
    assert "step 18 skipped" in told
    assert told == other_told
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
