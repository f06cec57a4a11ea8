"""Whether the files that a trial is named after are still those that it reads."""

import time
from pathlib import Path

from trimnorm.common.replica import Replica
from trimnorm.datasets import Data, Preprocessing, find_source
from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.errors import UserError
from trimnorm.study.spec.identity import assign_folders
from trimnorm.study.spec.plan import Study
from trimnorm.study.store.records import Json, Trial

_QUICK_SECONDS = 0.1  # a check this quick is never put off
_MOST_SHARE = 0.05  # of a trial's time, for slower ones


class Sources:
    """Made once the data and the model are loaded. Raises `UserError` if their files changed."""

    def __init__(self, trial: Trial, data: Data, replica: Replica) -> None:
        self.config, self.base, self._due_at = trial.config.data, Path(trial.base), 0.0
        # All else has been read by now, so a later change cannot reach this trial.
        streamed = isinstance(data.train, StreamedSplit) and self.config.path is not None
        self._digest = self._fingerprint() if streamed and replica.leads else None
        if replica.leads:
            alone = Study("", "", None, self.base, [trial])
            if assign_folders(alone, replica.world_size).trials[0].folder != trial.folder:
                raise _changed("the data, the weights or a module:function file")

    def check(self, *, last: bool) -> None:
        """Before each save, so that a checkpoint has learnt from no other data."""
        started = time.monotonic()
        if self._digest is None or (started < self._due_at and not last):
            return
        if self._fingerprint() != self._digest:
            raise _changed(f'the data at "{self.config.path}"')
        if (seconds := time.monotonic() - started) > _QUICK_SECONDS:
            self._due_at = started + seconds / _MOST_SHARE

    def _fingerprint(self) -> str:
        return find_source(self.config, self.base).fingerprint()


def check_scale(checkpoint: Json, data: Data, trial_folder: Path) -> None:
    """The same files make other inputs now than in the first release, if they are deep grey."""
    levels = data.preprocessing and data.preprocessing.levels
    if levels and levels != Preprocessing.from_checkpoint(checkpoint["preprocessing"]).levels:
        raise UserError(
            f"{trial_folder} began on these deep grey images at another scale, and cannot go on at "
            f"{levels[0]:g} to {levels[1]:g}; give the study a new folder with --out"
        )


def _changed(what: str) -> UserError:
    return UserError(
        f"{what} changed while the sweep ran. Put it back and the same command goes on; if not, "
        "it trains anew, in new folders. Logs and caches must lie outside data.path"
    )
