"""The `trimnorm` command in this process, where a hook can see each training step."""

import io
import runpy
import signal
import sys
from contextlib import redirect_stdout
from typing import NamedTuple
from unittest import mock

from torch.optim.optimizer import register_optimizer_step_post_hook


class Outcome(NamedTuple):
    exit_code: int
    printed: str
    steps: int  # of any optimizer


def run(*arguments, ctrl_c_at_step=None):
    steps = 0

    def count(*_):
        nonlocal steps
        steps += 1
        if steps == ctrl_c_at_step:
            signal.raise_signal(signal.SIGINT)

    with (
        mock.patch.object(sys, "argv", ["trimnorm", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as printed,
        register_optimizer_step_post_hook(count),
    ):
        try:
            runpy.run_module("trimnorm", run_name="__main__")
        except SystemExit as stop:
            return Outcome(stop.code, printed.getvalue(), steps)


def sweep(study, out, **keywords):
    here = "--workers", 0, "--threads", 1, "--device", "cpu"
    return run("sweep", study, "--out", out, *here, **keywords)
