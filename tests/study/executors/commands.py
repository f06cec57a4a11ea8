"""`trimnorm sweep` as a process of its own."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

from tests.processes import TIMEOUT, Process
from tests.study.studies import write_study


def sweep_arguments(folder: Path, overrides, *flags: str) -> list[str]:
    study = folder / "study.toml"
    if not study.exists():
        write_study(folder)
    arguments = ["sweep", str(study), *flags]
    arguments += ["--out", str(folder / "out"), "--device", "cpu", "--threads", "1"]
    return arguments + [part for override in overrides for part in ("--set", override)]


class Command:
    """`python -m MODULE ARGUMENTS...` in a session of its own, started at once."""

    def __init__(self, module: str, arguments: list[str], fault: str = ""):
        self.output, theirs = multiprocessing.Pipe(duplex=False)
        self.process = Process(target=_run_module, args=(module, arguments, fault, theirs))
        with theirs:
            self.process.start()

    def finish(self) -> tuple[int, str]:
        """Returns once the workers have ended too, since they hold the same pipe."""
        printed = b""
        try:
            while self.output.poll(TIMEOUT) and (part := os.read(self.output.fileno(), 2**16)):
                printed += part
            assert self.output.poll(), f"still running, after printing: {printed.decode()}"
            self.process.join(TIMEOUT)
        finally:
            self.process.kill()
        return self.process.exitcode, printed.decode()


def start_sweep(folder: Path, overrides, *flags: str, fault: str = "") -> Command:
    return Command("trimnorm", sweep_arguments(folder, overrides, *flags), fault)


def _run_module(module, arguments, fault, output):
    os.setsid()
    for stream in sys.stdout, sys.stderr:
        os.dup2(output.fileno(), stream.fileno())
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    os.environ["FAULT"] = fault
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
