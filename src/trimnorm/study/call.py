"""`trimnorm.sweep`: a study that is run from Python, in the caller's own process."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console

from trimnorm.common.devices import choose_device
from trimnorm.common.state import random_state_kept
from trimnorm.common.user_code import function_objects
from trimnorm.datasets.loading import forget_data
from trimnorm.errors import UserError
from trimnorm.study.reporting.result import StudySummary
from trimnorm.study.reporting.results import Summary
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source, source_from_dict
from trimnorm.study.store.records import load_study
from trimnorm.study.sweep import Options, run_sweep

# Trials seed the process's generators, so two at once would spoil each other's bits.
_turn = threading.RLock()
_running = threading.Event()


def sweep(
    study: str | os.PathLike[str] | Mapping[str, object],
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    device: str = "auto",
    threads: int | None = None,
    tensorboard: bool = False,
) -> StudySummary:
    """Train every arm of a study with every seed, and compare the arms.

    Trials run one at a time in this process, which keeps its random state, thread count and torch's
    switches. A second call runs only the trials that are missing, or have other code or data.
    Ctrl-C saves the running trial before it interrupts the caller.

    Args:
        study: a study file's path, a preset's name, or a dict with a study file's keys. In a dict,
            a function may stand wherever "module:function" does, and paths start at the working
            folder.
        out: the folder for the results; by default `runs/NAME`. It also names a dict that has no
            `name`.
        overrides: changes to the study, each as "KEY=VALUE", such as "train.epochs=1". An empty
            value removes the key.
        device: "auto", "cpu", "cuda" or "cuda:N".
        threads: CPU threads for each trial; by default torch's count.
        tensorboard: write event files to the folder's `tensorboard/` as training goes.

    Returns:
        The summary. It prints as the verdict, and a notebook displays it as the report.

    Raises:
        UserError: for a mistake in the study, or if a module that it uses has been edited since
            it was imported.

    Examples:
        >>> study = {
        ...     "seeds": range(3),
        ...     "data": {"name": "fashion-mnist-small"},
        ...     "arms": {"stock": {"norm": "stock"}, "8 bits": {"norm": "stock", "compress": 8}},
        ... }
        >>> print(trimnorm.sweep(study, out="runs/bits"))  # doctest: +SKIP
    """
    if threads is not None and not (isinstance(threads, int) and threads > 0):
        raise UserError(f"threads must be a positive integer or None, got {threads!r}")
    overrides = [overrides] if isinstance(overrides, str) else overrides
    # Plain lines in a notebook, which claims to be a terminal but cannot redraw a bar.
    console = Console(force_jupyter=False, force_terminal=sys.stdout.isatty())
    with _turn, random_state_kept([choose_device(str(device))]), function_objects():
        # The attribute marks a spawned process, such as a data worker, while it imports the script.
        if _running.is_set() or getattr(multiprocessing.current_process(), "_inheriting", False):
            raise UserError(
                "a script or module calls trimnorm.sweep when the study or a data worker imports "
                'it; put that call under `if __name__ == "__main__":`'
            )
        if isinstance(study, Mapping):
            # An export knows its files by the study's name, so two dicts should not share one.
            name = Path(out or "study").resolve().name
            planned = plan_study(source_from_dict(study, name, overrides))
        else:
            planned = plan_study(read_source(os.fspath(study), overrides))
        folder = (planned.default_folder if out is None else Path(out).expanduser()).absolute()
        options = Options(
            folder,
            device=str(device),
            workers=0,
            threads=threads,
            tensorboard=tensorboard,
            print_results=False,  # the summary does that
        )
        _running.set()
        try:
            exit_code = run_sweep(planned, options, console)
        finally:
            _running.clear()
            forget_data()
    if exit_code > 128:  # now that all is saved, the signal takes its usual course
        signal.raise_signal(exit_code - 128)
    return StudySummary(Summary(load_study(folder)), folder)
