"""`trimnorm sweep` as a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.study.studies import write_study

TIMEOUT = 600


def start_sweep(folder: Path, overrides, *flags: str, fault: str = "", launcher=()):
    study = folder / "study.toml"
    if not study.exists():
        write_study(folder)
    command = [sys.executable, *launcher, "-m", "trimnorm", "sweep", str(study), *flags]
    command += ["--out", str(folder / "out"), "--device", "cpu", "--threads", "1"]
    command += [part for override in overrides for part in ("--set", override)]
    return subprocess.Popen(
        command,
        env=os.environ | {"FAULT": fault, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process: subprocess.Popen) -> tuple[int, str]:
    """Returns once the workers have ended too, since they hold the same pipe."""
    try:
        printed, _ = process.communicate(timeout=TIMEOUT)
    finally:
        process.kill()
    return process.returncode, printed
