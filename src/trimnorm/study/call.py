"""`trimnorm.sweep`: a study run from Python, in the caller's own process."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console

from trimnorm.common.devices import choose_device
from trimnorm.common.state import random_state_kept
from trimnorm.common.user_code import callers_functions
from trimnorm.datasets.loading import forget_data
from trimnorm.errors import UserError
from trimnorm.study.reporting.result import StudySummary
from trimnorm.study.reporting.results import Summary
from trimnorm.study.spec.identity import default_folder
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source, source_from_dict
from trimnorm.study.store.records import load_study
from trimnorm.study.sweep import Options, run_sweep

# Trials seed the process's generators, so two at once would spoil each other's bits.
_turn = threading.RLock()
_running = threading.Event()


def sweep(
    study: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Sequence[str] = (),
    device: str = "auto",
    threads: int | None = None,
    tensorboard: bool = False,
) -> StudySummary:
    """Train every arm of a study with every seed, and return the summary.

    `study` is a study file, a preset's name, or a dict with a file's keys, in which a function
    may stand for "module:function". The options are those of the command `trimnorm sweep`;
    `overrides` is its `--set`. A second call runs only what is missing.

    >>> summary = trimnorm.sweep("quickstart", overrides=["seeds=[0, 1]"])
    """
    if threads is not None and not (isinstance(threads, int) and threads > 0):
        raise UserError(f"threads must be a positive integer or None, got {threads!r}")
    overrides = [overrides] if isinstance(overrides, str) else overrides
    # Plain lines in a notebook, which claims to be a terminal but cannot redraw a bar.
    console = Console(force_jupyter=False, force_terminal=sys.stdout.isatty())
    with _alone(), random_state_kept([choose_device(str(device))]), callers_functions():
        if isinstance(study, Mapping):
            # An export knows its files by the study's name, so two dicts should not share one.
            name = Path(out or "study").resolve().name
            planned = plan_study(source_from_dict(study, name, overrides))
        else:
            planned = plan_study(read_source(os.fspath(study), overrides))
        folder = (default_folder(planned) if out is None else Path(out).expanduser()).absolute()
        options = Options(
            folder,
            device=str(device),
            workers=0,
            threads=threads,
            tensorboard=tensorboard,
            print_results=False,  # the summary does that
        )
        exit_code = run_sweep(planned, options, console)
    if exit_code > 128:  # now that all is saved, the signal takes its usual course
        signal.raise_signal(exit_code - 128)
    return StudySummary(Summary(load_study(folder)), folder)


@contextmanager
def _alone() -> Iterator[None]:
    with _turn:
        if _running.is_set():
            raise UserError(
                "a module that the study names calls trimnorm.sweep when it is imported; put "
                'that call under `if __name__ == "__main__":`'
            )
        _running.set()
        try:
            yield
        finally:
            _running.clear()
            forget_data()
