"""A trial's data, model and optimizer, and the two things done with them: a step, an evaluation."""

import itertools
from collections.abc import Generator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trimnorm.datasets import Batch, DataConfig, load_data
from trimnorm.models import ModelConfig, build_model
from trimnorm.study.arms.gains import Scaling
from trimnorm.study.arms.variant import make_variant, widened
from trimnorm.study.spec.schema import NormConfig, TrainConfig
from trimnorm.study.store.records import Json, Trial
from trimnorm.study.training.optimizers import build_optimizer, lr_factor
from trimnorm.study.training.runtime import Place, reseed
from trimnorm.surgery import calibrate, status
from trimnorm.tasks.losses import build_loss

CLASSIFICATION_METRICS = ("val_loss", "top1", "top5")
DETECTION_METRICS = ("box_ap", "box_ap50", "seg_ap", "seg_ap50")


class Learner:
    """Built the same way whether a trial starts or resumes; `load_state` then moves it on."""

    def __init__(self, trial: Trial, place: Place) -> None:
        self.seed, self.place = trial.seed, place
        self.train = train = TrainConfig(**trial.config["train"])
        base, device = Path(trial.base), place.device

        # A user's function may draw its data at random; every trial must get the same.
        reseed(device, "data")
        self.data = load_data(DataConfig(**trial.config["data"]), base, device)
        self.steps_per_epoch = self.data.steps_per_epoch(train.batch_size, place.world_size)
        self.total_steps = train.total_steps(self.steps_per_epoch)

        model_config = ModelConfig(**trial.config["model"])
        self.loss = build_loss(model_config, self.data.info, base)
        reseed(device, self.seed, "weights")
        self.model = build_model(model_config, self.data.info, base).to(device)
        make_variant(
            self.model,
            trial.config,
            sync=train.sync_norm and place.world_size > 1,
            calibrate=self._calibrate if model_config.pretrained else None,
        )
        self.model.to(device).train()
        if train.channels_last:
            self.model.to(memory_format=torch.channels_last)

        self.gain = Scaling.of(NormConfig(**trial.config["norm"])).gain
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
                rank=self.place.rank,
                world_size=self.place.world_size,
            )

    def take_step(self, batch: Batch, step: int) -> Tensor:
        """One update. Returns the loss on the device, so as not to wait for a GPU."""
        reseed(self.place.device, self.seed, "step", step, self.place.rank)
        factor = lr_factor(self.train, step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        with self._autocast():
            loss, _ = self.loss(self._wrapped, self.prepared(batch))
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
        if self.place.world_size > 1:
            # Unsynchronised norms have drifted apart; the leader's are those that get saved.
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        reseed(self.place.device, self.seed, "evaluation")
        self.model.eval()
        with self._autocast():
            detects = self.data.info.task == "detection"
            metrics = self._evaluate_detector() if detects else self._evaluate_classifier()
        self.model.train()
        status(self.model, reset=True)  # a filtered group norm has counted these batches too
        return metrics

    def prepared(self, batch: Batch) -> Batch:
        """In the trial's memory format and precision; the model widens its own inputs."""
        inputs = batch.inputs
        if self.train.channels_last and isinstance(inputs, Tensor) and inputs.dim() == 4:
            batch = batch._replace(inputs=inputs.contiguous(memory_format=torch.channels_last))
        if self.train.precision == "float64":
            batch = batch._replace(targets=widened(batch.targets))
        return batch

    def no_metrics(self) -> Json:
        detects = self.data.info.task == "detection"
        return dict.fromkeys(DETECTION_METRICS if detects else CLASSIFICATION_METRICS)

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
        if self.place.world_size > 1:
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
        batches = self.data.train_batches(self.train.batch_size, seed=self.seed, epoch=0)
        calibrate(
            model,
            itertools.islice(batches, self.train.calibration_batches),
            forward=lambda model, batch: model(batch.inputs),
        )

    def _autocast(self) -> torch.autocast:
        mixed = self.train.precision in ("bfloat16", "float16")
        dtype = getattr(torch, self.train.precision) if mixed else None
        return torch.autocast(self.place.device.type, dtype, enabled=mixed)

    def _evaluate_detector(self) -> Json:
        from trimnorm.tasks.detection import evaluate_detection

        place = self.place
        return evaluate_detection(
            self.model,
            self.data,
            self.train.batch_size,
            rank=place.rank,
            world_size=place.world_size,
        )

    def _evaluate_classifier(self) -> Json:
        place = self.place
        sums = torch.zeros(5, dtype=torch.float64, device=place.device)
        samples, summed_loss, ranked, top1, top5 = sums
        for batch in self.data.val_batches(
            self.train.batch_size, rank=place.rank, world_size=place.world_size
        ):
            loss, logits = self.loss(self.model, self.prepared(batch))
            samples += batch.size
            summed_loss += loss.double() * batch.size
            if logits is not None:
                best = logits.topk(min(5, logits.shape[1])).indices
                hits = (best == batch.targets[:, None]) & ~logits.isnan().any(1, keepdim=True)
                ranked += batch.size
                top1 += hits[:, 0].sum()
                top5 += hits.sum()
        place.total(sums)
        metrics = {"val_loss": summed_loss / samples}
        if ranked:
            metrics |= {"top1": 100 * top1 / ranked, "top5": 100 * top5 / ranked}
        return {name: value.item() for name, value in metrics.items()}
