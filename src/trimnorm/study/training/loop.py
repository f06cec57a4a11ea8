"""The training loop: step, log, evaluate, checkpoint, from wherever the trial last stood."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from trimnorm.study.store import tensorboard
from trimnorm.study.store.checkpoint import load_checkpoint, save_checkpoint
from trimnorm.study.store.journal import Journal, append_line, make_line, rewrite_lines, take_mean
from trimnorm.study.store.records import Json
from trimnorm.study.training.diagnostics import diagnose, is_due
from trimnorm.study.training.signals import Stopped, stop_when_ready
from trimnorm.study.training.sources import Sources, check_scale
from trimnorm.study.training.trainer import Trainer
from trimnorm.tasks.metrics import TRAIN_LOSS

CHECKPOINT_SECONDS = 60.0
LOG_LINES = 100
MAX_STEPS_PER_LINE = 500
# In float16 an overflow is ordinary: the gradient scaler skips that step.
FLOAT16_PATIENCE = 20


class Loop:
    def __init__(self, trainer: Trainer, trial_folder: Path, sources: Sources) -> None:
        self.trainer, self.folder, self.replica = trainer, trial_folder, trainer.replica
        self.sources, self.journal = sources, Journal()
        if checkpoint := load_checkpoint(trial_folder):
            check_scale(checkpoint, trainer.data, trial_folder)
            trainer.load_state(checkpoint)
            self.journal = Journal(**checkpoint["journal"])
        self._outlets: list[Callable[[Json], None]] = []  # for each new line
        self._log_every = min(max(trainer.total_steps // LOG_LINES, 1), MAX_STEPS_PER_LINE)
        self._unread_losses: list[torch.Tensor] = []
        self._saved_at = time.monotonic()

    def run(self) -> None:
        """Train to the end or to divergence. On Ctrl-C or SIGTERM, save and raise `Stopped`."""
        with ExitStack() as stack:
            if self.replica.leads:
                rewrite_lines(self.folder, self.journal.lines)
                add_events = stack.enter_context(
                    tensorboard.events(self.folder, self.journal.lines)
                )
                self._outlets = [partial(append_line, self.folder), add_events]
            self._train()

    def _train(self) -> None:
        trainer, journal = self.trainer, self.journal
        with stop_when_ready() as signals, closing(trainer.batches(journal.step)) as batches:
            stop = False
            while not (self._is_over() or stop):
                batch = next(batches)
                if trainer.train.diagnostics and is_due(journal.step, trainer.total_steps):
                    self._log("diagnostics", **diagnose(trainer, batch, journal.step))
                self._unread_losses.append(trainer.take_step(batch, journal.step))
                journal.step += 1

                evaluate = self._evaluation_is_due()
                if evaluate or journal.step % self._log_every == 0:
                    self._log_loss()
                    evaluate |= journal.diverged
                if evaluate:
                    self._evaluate()

                overdue = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
                stop, overdue = self.replica.anywhere(bool(signals), overdue)
                if evaluate or overdue or stop:
                    self._save()
        if stop:  # another rank was signalled
            raise Stopped

    def _is_over(self) -> bool:
        journal = self.journal
        # Divergence counts once it is logged, so that it ends a resumed run at the same step.
        logged = not journal.since_log
        return journal.step >= self.trainer.total_steps or (journal.diverged and logged)

    def _evaluation_is_due(self) -> bool:
        trainer, step = self.trainer, self.journal.step
        period = trainer.train.eval_every * trainer.steps_per_epoch
        periodic = period > 0 and step % period == 0
        return periodic or step in trainer.train.eval_at or step == trainer.total_steps

    def _read_losses(self) -> None:
        if not self._unread_losses:
            return
        losses = self.replica.total(torch.stack(self._unread_losses).double().flatten())
        self._unread_losses.clear()
        self.journal.add_losses(
            (losses / self.replica.world_size).tolist(),
            patience=FLOAT16_PATIENCE if self.trainer.scaler.is_enabled() else 0,
            window=self.trainer.steps_per_epoch,
        )

    def _log_loss(self) -> None:
        self._read_losses()
        lr = self.trainer.optimizer.param_groups[0]["lr"]
        self._log("train", loss=take_mean(self.journal.since_log), lr=lr)

    def _evaluate(self) -> None:
        journal = self.journal
        journal.read_norms(self.trainer.model)
        journal.diverged |= not self.trainer.weights_are_finite()
        metrics: Json = {TRAIN_LOSS.key: take_mean(journal.since_evaluation)}
        # A diverged model's accuracy would be an accident of how NaN sorts.
        blank = dict.fromkeys(self.trainer.task.keys)
        metrics |= blank if journal.diverged else self.trainer.evaluate()
        self._log("eval", **metrics, **journal.take_counts())

    def _log(self, kind: str, /, **values: object) -> None:
        step = self.journal.step
        line = make_line(kind, step=step, epoch=step / self.trainer.steps_per_epoch, **values)
        self.journal.lines.append(line)
        for write in self._outlets:
            write(line)

    def _save(self) -> None:
        self._read_losses()
        self.sources.check(last=self._is_over())
        self.journal.read_norms(self.trainer.model)
        now = time.monotonic()
        self.journal.seconds += now - self._saved_at
        self._saved_at = now
        if self.replica.leads:
            data = self.trainer.data
            # With these, `load_trained` can rebuild the model without its training data.
            inputs = {
                "data_info": asdict(data.info),
                "preprocessing": data.preprocessing and asdict(data.preprocessing),
            }
            journal = {"journal": vars(self.journal)}
            save_checkpoint(self.folder, self.trainer.state() | journal | inputs)
