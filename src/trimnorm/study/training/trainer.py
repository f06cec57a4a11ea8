"""A trial's data, model and optimizer, and the two things done with them: a step, an evaluation."""

import itertools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from trimnorm.common.replica import Replica
from trimnorm.datasets import Batch, Data, load_data
from trimnorm.models import build_model
from trimnorm.study.arms.guard import guard_of
from trimnorm.study.arms.norms import scaling_of
from trimnorm.study.arms.variant import make_variant, widened
from trimnorm.study.store.records import Json, Trial
from trimnorm.study.training.optimizers import build_optimizer, lr_factor
from trimnorm.study.training.runtime import reseed
from trimnorm.surgery import calibrate, status
from trimnorm.tasks import Task, build_task


class Trainer:
    """Built the same way whether a trial starts or resumes; `load_state` then moves it on."""

    def __init__(self, trial: Trial, replica: Replica) -> None:
        self.seed, self.replica = trial.seed, replica
        self.train = train = trial.config.train
        base, device = Path(trial.base), replica.device

        # A user's function may draw its data at random; every trial must get the same.
        reseed(device, "data")
        self.data = load_data(trial.config.data, base, device)
        if train.clip_inputs:
            self.data = self.data.clipped()
        if train.drop_corrupted:
            self.data = self.data.without_corrupted()
        self.steps_per_epoch = self.data.steps_per_epoch(train.batch_size, replica.world_size)
        self.total_steps = train.total_steps(self.steps_per_epoch)

        self.task = build_task(trial.config.model, self.data, base, trial.metric_functions)
        reseed(device, self.seed, "weights")
        self.model = build_model(trial.config.model, self.data.info, base).to(device)
        make_variant(
            self.model,
            trial.config,
            base=base,
            sync=train.sync_norm and replica.world_size > 1,
            calibrate=self._calibrate if trial.config.model.pretrained else None,
        )
        self.model.to(device).train()
        if train.channels_last:
            self.model.to(memory_format=torch.channels_last)

        self.gain = scaling_of(trial.config.norm).gain
        self.optimizer = build_optimizer(self.model, train, self.gain)
        self.scaler = torch.amp.GradScaler(device.type, enabled=train.precision == "float16")
        self._wrapped = self._wrap(self.model)

    def batches(self, step: int) -> Generator[Batch, None, None]:
        """This rank's share of every training batch that follows `step` finished ones."""
        first_epoch, start = divmod(step, self.steps_per_epoch)
        for epoch in itertools.count(first_epoch):
            yield from self.data.train_batches(
                self.train.batch_size,
                seed=self.seed,
                epoch=epoch,
                start=start if epoch == first_epoch else 0,
                rank=self.replica.rank,
                world_size=self.replica.world_size,
            )

    def take_step(self, batch: Batch, step: int) -> Tensor:
        """One update. Returns the loss on the device, so as not to wait for a GPU."""
        reseed(self.replica.device, self.seed, "step", step, self.replica.rank)
        factor = lr_factor(self.train, step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        with self._autocast():
            loss = self.task.loss(self._wrapped, self.prepared(batch))
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if self.train.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.train.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.detach()

    @torch.no_grad()
    def evaluate(self) -> Json:
        """Metrics over every validation sample exactly once, the same on all ranks."""
        if self.train.update_bn:
            self._update_statistics()
        if self.replica.world_size > 1:
            # Unsynchronised norms have drifted apart; the leader's are those that get saved.
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        reseed(self.replica.device, self.seed, "evaluation")
        self.model.eval()
        batches = self.data.val_batches(
            self.train.batch_size, rank=self.replica.rank, world_size=self.replica.world_size
        )
        with self._autocast():
            metrics = self.task.evaluate(self.model, map(self.prepared, batches), self.replica)
        own = self.task.own.take(self.replica)
        self.model.train()
        status(self.model, reset=True)  # a guard or a group norm has counted these batches too
        return {metric.key: value for metric, value in metrics.items()} | own

    def prepared(self, batch: Batch) -> Batch:
        """In the trial's memory format and precision; the model widens its own inputs."""
        inputs = batch.inputs
        if self.train.channels_last and isinstance(inputs, Tensor) and inputs.dim() == 4:
            batch = batch._replace(inputs=inputs.contiguous(memory_format=torch.channels_last))
        if self.train.precision == "float64":
            batch = batch._replace(targets=widened(batch.targets))
        return batch

    def weights_are_finite(self) -> bool:
        return bool(torch.stack([p.isfinite().all() for p in self.model.parameters()]).all())

    def state(self) -> Json:
        return {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state(self, state: Json) -> None:
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer, "scaler": self.scaler}

    def _wrap(self, model: Any) -> nn.Module:
        if self.replica.world_size > 1:
            # Looking for unused parameters also stops DDP from regrouping its gradients after the
            # first step, which would sum them in another order after a resume.
            model = DistributedDataParallel(model, find_unused_parameters=True)
        if self.train.compile:
            # Graphs left by earlier trials would count towards the limit on recompilation.
            torch.compiler.reset()
            model = torch.compile(model)
        return model

    def _calibrate(self, model: nn.Module) -> None:
        # Whole batches on every rank, so that all ranks end with the same model.
        if self.train.guard:  # it learns only in train mode, and calibration runs in eval mode
            for batch in self._first_batches(self.data):
                guard_of(model).train()(batch.inputs)
        batches = self._first_batches(self.data)
        calibrate(model, batches, forward=lambda model, batch: model(batch.inputs))
        status(model, reset=True)

    def _update_statistics(self) -> None:
        """Replace the norms' running statistics by those of samples that are not corrupted."""
        replica = self.replica
        reseed(replica.device, self.seed, "statistics", replica.rank)
        sound = self.data.without_corrupted()
        batches = self._first_batches(sound, replica.rank, replica.world_size)
        with self._autocast():
            update_bn(([self.prepared(batch)] for batch in batches), _Loss(self.task, self.model))

    def _first_batches(self, data: Data, rank: int = 0, world_size: int = 1) -> Iterator[Batch]:
        batches = data.train_batches(
            self.train.batch_size, seed=self.seed, epoch=0, rank=rank, world_size=world_size
        )
        return itertools.islice(batches, self.train.calibration_batches)

    def _autocast(self) -> torch.autocast:
        mixed = self.train.precision in ("bfloat16", "float16")
        dtype = getattr(torch, self.train.precision) if mixed else None
        return torch.autocast(self.replica.device.type, dtype, enabled=mixed)


class _Loss(nn.Module):
    """For `update_bn`, which passes one argument: a detector in train mode needs its targets."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Batch) -> Tensor:
        return self.task.loss(self.model, batch)
