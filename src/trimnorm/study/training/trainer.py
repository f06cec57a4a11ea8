"""A trial's data, model and optimizer, and the two things done with them: a step, an evaluation."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from trimnorm.common.batches import Batch, named_tensors
from trimnorm.common.memory import peak_bytes
from trimnorm.common.replica import Replica
from trimnorm.compression import compress
from trimnorm.datasets import Data, load_data
from trimnorm.errors import UserError
from trimnorm.guards.samples import SampleGuard
from trimnorm.guards.steps import StepGuard
from trimnorm.models import build_model
from trimnorm.study.arms.norms import scaling_of
from trimnorm.study.arms.variant import make_variant, to_float64
from trimnorm.study.schema import Json
from trimnorm.study.store.records import Trial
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
        self._guard = SampleGuard().to(device) if train.guard else None
        make_variant(
            self.model,
            trial.config,
            base=base,
            sync=train.sync_norm and replica.world_size > 1,
            calibrate=self._calibrate if trial.config.model.pretrained else None,
            guard=self._guard,
        )
        self.model.to(device).train()
        status(self.model, reset=True)  # calibration is no part of the training
        if train.channels_last:
            self.model.to(memory_format=torch.channels_last)

        self.gain = scaling_of(trial.config.norm).gain
        self.optimizer = build_optimizer(self.model, train, self.gain)
        self.scaler = torch.amp.GradScaler(device.type, enabled=train.precision == "float16")
        self._wrapped = self.model
        if replica.world_size > 1:
            # Looking for unused parameters also stops DDP from regrouping its gradients after the
            # first step, which would sum them in another order after a resume.
            self._wrapped = DistributedDataParallel(self.model, find_unused_parameters=True)
        if train.compile:
            # Graphs left by earlier trials would count towards the limit on recompilation.
            torch.compiler.reset()
            self._wrapped = torch.compile(self._wrapped)  # type: ignore[assignment]
        self.step_guard = StepGuard(self.model, self.optimizer) if train.step_guard else None

    def batches(self, step: int) -> Generator[Batch, None, None]:
        """Yield this rank's share of every training batch that follows `step` finished ones."""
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
        """Make one update. Return the loss on the device, so as not to wait for a GPU."""
        inputs = batch.inputs[0] if isinstance(batch.inputs, list | tuple) else batch.inputs
        if self._guard and not (isinstance(inputs, Tensor) and inputs.is_floating_point()):
            raise UserError(
                "guard = true takes inputs that are a floating-point tensor or a list of them, got "
                f"{getattr(inputs, 'dtype', type(inputs).__name__)}; remove it, or put a "
                "SampleGuard in your model"
            )
        reseed(self.replica.device, self.seed, "step", step, self.replica.rank)
        factor = lr_factor(self.train, step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        with compress(self.model, self.train.compress) if self.train.compress else nullcontext():
            with self._autocast():
                loss = self.task.loss(self._wrapped, self.prepared(batch), self._sound_rows)
            self.scaler.scale(loss).backward()
        if self.train.clip_norm:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.train.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def measure_step(self, batch: Batch, step: int) -> tuple[Tensor, int]:
        """Take a step, and return its loss and its peak memory in bytes.

        The peak is the allocator's, temporaries included, on top of the model, the optimizer's
        state and the batch. Data that is held on the device does not count.
        """
        held = self.model.state_dict(), list(self.optimizer.state.values()), batch
        sizes = {x.data_ptr(): x.nbytes for _, x in named_tensors(held) if not x.is_sparse}
        losses = []
        peak = peak_bytes(lambda: losses.append(self.take_step(batch, step)), self.replica.device)
        return losses[0], sum(sizes.values()) + peak

    @torch.no_grad()
    def evaluate(self) -> Json:
        """Return the metrics over every validation sample exactly once, the same on all ranks."""
        replica = self.replica
        if self.train.update_bn:
            reseed(replica.device, self.seed, "statistics", replica.rank)
            sound = self.data.without_corrupted()
            first = self._first_batches(sound, replica.rank, replica.world_size)
            with self._autocast():
                update_bn(([self.prepared(one)] for one in first), _Loss(self.task, self.model))
        if replica.world_size > 1:
            # Unsynchronised norms have drifted apart; the leader's are those that get saved.
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        if self.step_guard:  # loading tells it that these statistics are the ones to go back to
            self.model.load_state_dict(self.model.state_dict())
        reseed(replica.device, self.seed, "evaluation")
        self.model.eval()
        batches = self.data.val_batches(
            self.train.batch_size, rank=replica.rank, world_size=replica.world_size
        )
        with self._autocast():
            metrics = self.task.evaluate(self.model, map(self.prepared, batches), replica)
        own = self.task.own.take(replica)
        self.model.train()
        status(self.model, reset=True)  # a guard or a group norm has counted these batches too
        return {metric.key: value for metric, value in metrics.items()} | own

    def prepared(self, batch: Batch) -> Batch:
        """Return a batch in the trial's memory format and precision. The model casts the inputs."""
        inputs = batch.inputs
        if self.train.channels_last and isinstance(inputs, Tensor) and inputs.dim() == 4:
            batch = batch._replace(inputs=inputs.contiguous(memory_format=torch.channels_last))
        if self.train.precision == "float64":
            batch = batch._replace(targets=to_float64(batch.targets))
        return batch

    def state(self) -> Json:
        """Return all that a checkpoint needs of the trainer. Every rank must call this."""
        state: Json = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }
        if self.step_guard:  # each rank's has seen other targets
            state["step_guard"] = self.replica.gather(self.step_guard.state_dict())
        return state

    def load_state(self, state: Json) -> None:
        """Go on from what `state` returned."""
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.scaler.load_state_dict(state["scaler"])
        if self.step_guard:
            self.step_guard.load_state_dict(state["step_guard"][self.replica.rank])

    def _sound_rows(self, outputs: object, targets: object) -> tuple[object, object]:
        if self.step_guard and isinstance(outputs, Tensor) and isinstance(targets, Tensor):
            return self.step_guard.sound(outputs, targets)
        return outputs, targets

    def _calibrate(self, model: nn.Module) -> None:
        # Whole batches on every rank, so that all ranks end with the same model.
        guard: nn.Module = nn.Identity()
        if self._guard:
            self._guard.teach(batch.inputs for batch in self._first_batches(self.data))
            guard = self._guard.eval()
        batches = self._first_batches(self.data)
        calibrate(model, batches, forward=lambda model, batch: model(guard(batch.inputs)))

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
    """Takes a whole batch for `update_bn`, since a detector in train mode needs its targets."""

    def __init__(self, task: Task, model: nn.Module) -> None:
        super().__init__()
        self.task, self.model = task, model

    def forward(self, batch: Batch) -> Tensor:
        return self.task.loss(self.model, batch)
