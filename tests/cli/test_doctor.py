import re
import subprocess
import sys

import pytest
import torch

from trimnorm.bench import doctor
from trimnorm.kernels import dispatch


@pytest.mark.slow
def test_doctor_explains_a_fallback_and_needs_no_pydantic():
    code = (
        "import sys; sys.modules.update(pydantic=None, numba=None);"
        "from trimnorm.cli import main; main()"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, "doctor"], text=True)
    assert f"torch {torch.__version__.partition('+')[0]}" in printed
    assert "backend: torch, in place of numba: numba is not installed" in printed
    assert "self-check: torch agrees with the reference" in printed
    assert re.search(r"channels-last.* [\d.]+ ms, [\d.]+ of stock's time", printed)


def test_doctor_names_the_threading_layer(monkeypatch):
    monkeypatch.setattr(doctor, "_timed", lambda *_: "")
    lines = "\n".join(doctor._examine(torch.device("cpu")))
    assert re.search("threading layer: (omp|tbb|workqueue)", lines)


def test_doctor_goes_on_past_a_device_that_the_forced_backend_refuses(monkeypatch, capsys):
    devices = [(torch.device("meta"), "first"), (torch.device("meta"), "second")]
    monkeypatch.setattr(doctor, "_devices", lambda: devices)
    with dispatch.backend("numba"):
        doctor.run()
    assert re.search("first.*numba backend cannot serve.*second", capsys.readouterr().out, re.S)
