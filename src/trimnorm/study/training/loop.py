"""The training loop: step, log, evaluate, checkpoint, from wherever the trial last stood."""

import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import torch

from trimnorm.study.store.checkpoint import load_checkpoint, save_checkpoint
from trimnorm.study.store.journal import Journal, append_line, make_line, rewrite_lines
from trimnorm.study.training.diagnostics import diagnose, is_due
from trimnorm.study.training.signals import Stopped, stop_when_ready
from trimnorm.study.training.trainer import Learner

CHECKPOINT_SECONDS = 60.0
LOG_LINES = 100
MAX_STEPS_PER_LINE = 500
# In float16 an overflow is ordinary: the gradient scaler skips that step.
FLOAT16_PATIENCE = 20


class Loop:
    def __init__(self, learner: Learner, trial_folder: Path) -> None:
        self.learner, self.folder, self.place = learner, trial_folder, learner.place
        self.journal = Journal()
        if checkpoint := load_checkpoint(trial_folder):
            learner.load_state(checkpoint)
            self.journal = Journal(**checkpoint["journal"])
        if self.place.leads:
            rewrite_lines(trial_folder, self.journal.lines)
        self._log_every = min(max(learner.total_steps // LOG_LINES, 1), MAX_STEPS_PER_LINE)
        self._unread_losses: list[torch.Tensor] = []
        self._saved_at = time.monotonic()

    def run(self) -> None:
        """Train to the end or to divergence. On Ctrl-C or SIGTERM, save and raise `Stopped`."""
        learner, journal = self.learner, self.journal
        with stop_when_ready() as signals, closing(learner.batches(journal.step)) as batches:
            stop = False
            while not (self._is_over() or stop):
                batch = next(batches)
                if learner.train.diagnostics and is_due(journal.step, learner.total_steps):
                    self._log("diagnostics", **diagnose(learner, batch, journal.step))
                self._unread_losses.append(learner.take_step(batch, journal.step))
                journal.step += 1

                evaluate = self._evaluation_is_due()
                if evaluate or journal.step % self._log_every == 0:
                    self._log_loss()
                    evaluate |= journal.diverged
                if evaluate:
                    self._evaluate()

                overdue = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
                stop, overdue = self.place.anywhere(bool(signals), overdue)
                if evaluate or overdue or stop:
                    self._save()
        if stop:  # another rank was signalled
            raise Stopped

    def _is_over(self) -> bool:
        journal = self.journal
        # Divergence counts once it is logged, so that it ends a resumed run at the same step.
        logged = not journal.since_log
        return journal.step >= self.learner.total_steps or (journal.diverged and logged)

    def _evaluation_is_due(self) -> bool:
        learner, step = self.learner, self.journal.step
        period = learner.train.eval_every * learner.steps_per_epoch
        periodic = period > 0 and step % period == 0
        return periodic or step in learner.train.eval_at or step == learner.total_steps

    def _read_losses(self) -> None:
        if not self._unread_losses:
            return
        losses = self.place.total(torch.stack(self._unread_losses).double().flatten())
        self._unread_losses.clear()
        self.journal.add_losses(
            (losses / self.place.world_size).tolist(),
            patience=FLOAT16_PATIENCE if self.learner.scaler.is_enabled() else 0,
            window=self.learner.steps_per_epoch,
        )

    def _log_loss(self) -> None:
        self._read_losses()
        lr = self.learner.optimizer.param_groups[0]["lr"]
        self._log("train", loss=self.journal.take_loss(), lr=lr)

    def _evaluate(self) -> None:
        journal = self.journal
        journal.read_norms(self.learner.model)
        journal.diverged |= not self.learner.weights_are_finite()
        metrics = {"train_loss": journal.take_evaluation_loss()}
        # A diverged model's accuracy would be an accident of how NaN sorts.
        metrics |= self.learner.no_metrics() if journal.diverged else self.learner.evaluate()
        filtered = journal.take_filtered()
        self._log("eval", **metrics, **({"filtered": filtered} if filtered else {}))

    def _log(self, kind: str, **values: object) -> None:
        step = self.journal.step
        line = make_line(kind, step=step, epoch=step / self.learner.steps_per_epoch, **values)
        self.journal.lines.append(line)
        if self.place.leads:
            append_line(self.folder, line)

    def _save(self) -> None:
        self._read_losses()
        self.journal.read_norms(self.learner.model)
        now = time.monotonic()
        self.journal.seconds += now - self._saved_at
        self._saved_at = now
        if self.place.leads:
            data = self.learner.data
            # With these, `load_trained` can rebuild the model without its training data.
            inputs = {
                "data_info": asdict(data.info),
                "preprocessing": data.preprocessing and asdict(data.preprocessing),
            }
            journal = {"journal": vars(self.journal)}
            save_checkpoint(self.folder, self.learner.state() | journal | inputs)
