"""Check that a trial reads the code, the weights and the data that it is filed under."""

import time
from pathlib import Path

from trimnorm.common.replica import Replica
from trimnorm.common.user_files import digest_source
from trimnorm.datasets import Data
from trimnorm.errors import UserError
from trimnorm.study.spec.identity import digest_weights
from trimnorm.study.store.records import Trial

_QUICK_SECONDS = 0.1  # a check this quick is never put off
_MOST_SHARE = 0.05  # of a trial's time, for slower ones
_REMEDY = "Put it back and the same command goes on; if not, it trains anew, in new folders"


def check_files(trial: Trial) -> None:
    """Refuse to go on if a file of the user's code, or of weights, has changed since the plan."""
    for path, digest in trial.files.items():
        if digest_source(Path(path)) != digest:
            raise UserError(f"{path} changed while the sweep ran. {_REMEDY}")
    if digest_weights(trial.config.model, Path(trial.base)) != trial.sources["weights"]:
        raise UserError(f"the model's file of weights changed while the sweep ran. {_REMEDY}")


class DataCheck:
    """Compares a trial's data with its digest in the plan: when it is made, and on each call.

    A call comes before each save, so that no checkpoint has learnt from other data. That is
    instant for data in memory. Streamed data is read again, as often as takes 5% of the time.
    """

    def __init__(self, trial: Trial, data: Data, replica: Replica) -> None:
        self._trial, self._data, self._leads, self._due_at = trial, data, replica.leads, 0.0
        self(last=False)

    def __call__(self, *, last: bool) -> None:
        started = time.monotonic()
        if not self._leads or (started < self._due_at and not last):
            return
        if self._data.fingerprint().digest != self._trial.sources["data"]:
            config = self._trial.config.data
            raise UserError(
                f'the data "{config.name or config.path}" changed while the sweep ran. {_REMEDY}. '
                "Logs must lie outside data.path, and a data function must seed any random "
                "generator of its own"
            )
        if (seconds := time.monotonic() - started) > _QUICK_SECONDS:
            self._due_at = started + seconds / _MOST_SHARE
