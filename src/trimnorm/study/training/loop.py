"""The training loop: step, log, evaluate and checkpoint, from wherever the trial last stood."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from trimnorm.errors import DivergenceError
from trimnorm.study.schema import Json
from trimnorm.study.store import tensorboard
from trimnorm.study.store.checkpoint import load_checkpoint, save_checkpoint
from trimnorm.study.store.history import append_line, write_history
from trimnorm.study.store.records import METRICS_FILE
from trimnorm.study.training.diagnostics import diagnose, is_due
from trimnorm.study.training.journal import Journal, take_mean
from trimnorm.study.training.signals import Stopped, stop_when_ready
from trimnorm.study.training.sources import DataCheck
from trimnorm.study.training.trainer import Trainer
from trimnorm.tasks.metrics import TRAIN_LOSS

CHECKPOINT_SECONDS = 60.0
LOG_LINES = 100
MAX_STEPS_PER_LINE = 500
# In float16 an overflow is ordinary: the gradient scaler skips that step.
FLOAT16_PATIENCE = 20


class Loop:
    """Trains a trial from its checkpoint, if it has one. Only the leading rank writes."""

    def __init__(self, trainer: Trainer, trial_folder: Path, check_data: DataCheck) -> None:
        self.trainer, self.folder, self.replica = trainer, trial_folder, trainer.replica
        self.check_data, self.journal = check_data, Journal()
        # With these, `load_trained` can rebuild the model without its training data.
        data = trainer.data
        preprocessing = asdict(data.preprocessing) if data.preprocessing else None
        self._inputs = {"data_info": asdict(data.info), "preprocessing": preprocessing}
        if checkpoint := load_checkpoint(trial_folder):
            trainer.load_state(checkpoint)
            self.journal = Journal(**checkpoint["journal"])
        self._writers: list[Callable[[Json], None]] = []  # each gets every new line
        self._unread_losses: list[torch.Tensor] = []
        self._saved_at = time.monotonic()

    def run(self) -> None:
        """Train to the end or to divergence. On Ctrl-C or SIGTERM, save and raise `Stopped`."""
        trainer, journal, train = self.trainer, self.journal, self.trainer.train
        log_every = min(max(trainer.total_steps // LOG_LINES, 1), MAX_STEPS_PER_LINE)
        period = train.eval_every * trainer.steps_per_epoch
        stop = False
        with ExitStack() as stack:
            if self.replica.leads:
                log = self.folder / METRICS_FILE
                write_history(log, journal.lines)  # drops what came after the checkpoint
                add_events = stack.enter_context(tensorboard.events(self.folder, journal.lines))
                self._writers = [partial(append_line, log), add_events]
            signals = stack.enter_context(stop_when_ready())
            batches = stack.enter_context(closing(trainer.batches(journal.step)))

            while not (self._is_over() or stop):
                batch = next(batches)
                if train.diagnostics and is_due(journal.step, trainer.total_steps):
                    self._log("diagnostics", diagnose(trainer, batch, journal.step))
                try:
                    # The first step that finds the optimizer's state in place is a typical one.
                    if journal.peak_memory is None and (journal.step or trainer.total_steps == 1):
                        loss, journal.peak_memory = trainer.measure_step(batch, journal.step)
                    else:
                        loss = trainer.take_step(batch, journal.step)
                except DivergenceError:  # the step guard has given up
                    journal.diverged = True
                    loss = torch.tensor(math.nan, device=self.replica.device)
                self._unread_losses.append(loss)
                journal.step += 1

                step = journal.step
                evaluate = step in (*train.eval_at, trainer.total_steps)
                evaluate |= period > 0 and step % period == 0
                if evaluate or step % log_every == 0:
                    self._read_losses()
                    lr = trainer.optimizer.param_groups[0]["lr"]
                    self._log("train", {"loss": take_mean(journal.since_log), "lr": lr})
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
        logged = not (journal.since_log or self._unread_losses)
        return journal.step >= self.trainer.total_steps or (journal.diverged and logged)

    def _read_losses(self) -> None:
        """Fetch the latest steps' losses from the device, as means over the ranks."""
        if not self._unread_losses:
            return
        trainer = self.trainer
        losses = torch.stack([loss.double().reshape(()) for loss in self._unread_losses])
        self._unread_losses.clear()
        patience = FLOAT16_PATIENCE if trainer.scaler.is_enabled() else 0
        self.journal.add_losses(
            (self.replica.total(losses) / self.replica.world_size).tolist(),
            patience=math.inf if trainer.step_guard else patience,
            window=trainer.steps_per_epoch,
        )

    def _evaluate(self) -> None:
        journal, trainer = self.journal, self.trainer
        journal.read_counts(trainer.model)
        weights = trainer.model.parameters()
        journal.diverged |= not torch.stack([weight.isfinite().all() for weight in weights]).all()
        metrics: Json = {TRAIN_LOSS.key: take_mean(journal.since_evaluation)}
        # A diverged model's accuracy would be an accident of how NaN sorts.
        metrics |= dict.fromkeys(trainer.task.keys) if journal.diverged else trainer.evaluate()
        totals = {}
        if guard := trainer.step_guard:
            totals = {
                "steps": journal.step,
                "clipped": guard.clipped,
                "skipped": guard.skipped,
                "dropped_targets": guard.dropped_rows,
            }
        self._log("eval", metrics | journal.take_counts(totals))

    def _log(self, kind: str, values: Json) -> None:
        step = self.journal.step
        line = {"kind": kind, "step": step, "epoch": step / self.trainer.steps_per_epoch}
        for name, value in values.items():  # JSON has no NaN
            line[name] = None if isinstance(value, float) and not math.isfinite(value) else value
        self.journal.lines.append(line)
        for write in self._writers:
            write(line)

    def _save(self) -> None:
        self._read_losses()
        self.check_data(last=self._is_over())
        self.journal.read_counts(self.trainer.model)
        now = time.monotonic()
        self.journal.seconds += now - self._saved_at
        self._saved_at = now
        state = self.trainer.state()  # on every rank, since it gathers from them all
        if self.replica.leads:
            save_checkpoint(self.folder, state | {"journal": vars(self.journal)} | self._inputs)
