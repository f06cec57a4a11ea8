import copy
import io
import itertools
import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from torch import nn

import trimnorm
from tests.study import own
from tests.study.own import METRIC, PARTS, WORST
from trimnorm.common.tables import styled
from trimnorm.errors import UserError


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with own.without_report():
        yield


@pytest.fixture
def study():
    """That of `own`, as a notebook would write it."""
    exec(PARTS + METRIC, cell := {"__name__": "__main__"})
    return {
        "seeds": range(1),
        "data": {"name": cell["data"]},
        "model": {"name": cell["network"], "loss": nn.MSELoss()},
        "train": {"epochs": np.int64(2), "batch_size": 16},
        "arms": {"control": {"norm": "stock"}},
        "metrics": {"worst": {"function": cell["worst"], "higher_is_better": False}},
    }


def trials(study, **options):
    return trimnorm.sweep(study, **{"device": "cpu", "threads": 1} | options).to_dict()["trials"]


def test_a_dict_of_functions_trains_as_the_file_does_and_is_left_as_it_was(tmp_path, study):
    before = copy.copy(study) | {"train": dict(study["train"])}
    (from_dict,) = trials(study, overrides=["train.lr=0.01"])
    (from_file,) = trials(own.write(tmp_path), out="other", overrides=[WORST, "train.lr=0.01"])
    assert from_dict["weights_sha256"] == from_file["weights_sha256"]
    assert from_dict["metrics"] == from_file["metrics"]
    assert study == before
    assert (tmp_path / "runs" / "study" / from_dict["folder"]).is_dir()


def test_a_second_call_trains_only_what_a_redefined_function_changes(study, monkeypatch, capsys):
    study["arms"]["mine"] = {"norm": "__main__:mine"}
    for eps, count in (0.1, 2), (0.1, 0), (0.2, 1):

        def mine(stock, eps=eps):
            return nn.LayerNorm(stock.num_features, eps)

        monkeypatch.setattr(sys.modules["__main__"], "mine", mine, raising=False)
        trials(study)
        assert f"{count} of 2 trials to run" in capsys.readouterr().out


def test_two_functions_of_one_name_stay_apart(study):
    def norm_with(eps):
        def norm(stock):
            return nn.BatchNorm1d(stock.num_features, eps)

        return norm

    study["arms"]["mine"] = {"norm": [norm_with(1e-5), norm_with(1.0)]}
    control, same, other = (trial["weights_sha256"] for trial in trials(study))
    assert control == same != other


def settings():
    backends = torch.backends
    return (
        (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        (torch.get_deterministic_debug_mode(), backends.cudnn.benchmark),
        (torch.get_float32_matmul_precision(), backends.cudnn.conv.fp32_precision),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
    )


def test_the_caller_s_settings_neither_reach_the_trials_nor_change(study, monkeypatch, request):
    expected = trials(study, out="plain", threads=2)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    request.addfinalizer(lambda: setattr(torch.backends.cudnn, "allow_tf32", True))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(torch.float64)
    with torch.no_grad():
        before = settings()
        assert trials(study, threads=2) == expected
        assert settings() == before


def test_sweeps_from_two_threads_give_the_bits_of_one(study):
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda out: trials(study, out=out), "ab"))
    assert found == [trials(study)] * 2


def test_ctrl_c_saves_and_then_interrupts_the_caller(request, tmp_path, study):
    # As in a terminal: a shell's background job starts with SIGINT ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    def loss(outputs, targets):
        if torch.is_grad_enabled() and os.environ.pop("INTERRUPT", None):
            signal.raise_signal(signal.SIGINT)
        return (outputs - targets).square().mean()

    study["model"]["loss"], os.environ["INTERRUPT"] = loss, "1"
    with pytest.raises(KeyboardInterrupt):
        trials(study)
    (checkpoint,) = tmp_path.glob("runs/study/*/checkpoint.pt")
    assert torch.load(checkpoint)["journal"]["step"] == 1
    assert trials(study) == trials(study, out="unbroken")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": range(10**9)}, "seeds takes the study past the limit"),
        ({"seeds": range(10**30)}, "seeds takes the study past the limit"),
        ({"train": {"lr": np.broadcast_to(0.1, (1, 10**10))}}, "train.lr takes the study past"),
        ({"seeds": range(100_001)}, "has 100,001 trials"),
        ({"seeds": itertools.count()}, "seeds must be of type list"),
        ({"train": {1: 2}}, "the keys of train must be text"),
        ({"arms": {"a": {"norm": "__main__:absent"}}}, 'has no function "absent"'),
        ({"arms": {"a": {"norm": nn.Identity, "args": {"norm": abs}}}}, "that JSON can hold"),
        ({"model": {"name": nn.Linear(2, 2)}}, "a function that builds"),
        ({"data": {"name": "again:data"}}, 'under `if __name__ == "__main__":`'),
    ],
)
def test_a_mistake_is_raised_with_its_cause(tmp_path, study, change, message):
    (tmp_path / "again.py").write_text("import trimnorm\ndata = trimnorm.sweep('quickstart')")
    with pytest.raises(UserError, match=message):
        trials(study | change)


SCRIPT = """
import multiprocessing, sys
import trimnorm

assert not {"trimnorm.study", "pydantic", "matplotlib"} & set(sys.modules)
multiprocessing.set_start_method("spawn", force=True)

class Rows:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((4,), float(index)), torch.ones(1), f"row {index}"

def rows():
    return Rows(), Rows()

study = {
    "data": {"name": "__main__:rows", "workers": 1},
    "model": {"name": "script:network", "loss": "torch.nn:MSELoss"},
    "train": {"steps": 1},
    "arms": {"control": {"norm": "stock"}},
}
if GUARD:
    print(trimnorm.sweep(study, device="cpu").to_dict()["trials"][0]["status"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [True, False])
def test_where_workers_are_spawned_a_script_is_told_to_guard_its_sweep(tmp_path, guarded):
    guard = '__name__ == "__main__"' if guarded else "True"
    (tmp_path / "script.py").write_text(PARTS + SCRIPT.replace("GUARD", guard))
    run = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=600)
    if guarded:
        assert run.stdout.endswith("finished\n"), run.stdout + run.stderr
    else:
        assert 'put that call under `if __name__ == "__main__":`' in run.stderr


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "ascii"])
def test_a_sweep_and_its_summary_print_in_any_encoding(study, encoding):
    study["arms"]["σ"] = {"norm": "none"}
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)) as stdout:
        print(trimnorm.sweep(study, device="cpu"))
        print(styled("−1.00"))
    printed = stdout.buffer.getvalue()
    assert set(re.findall(rb"\\u(\w{4})", printed)) <= {b"03c3", b"201c", b"201d"}
    assert printed.count(b"u03c3") >= 2
    assert printed.split()[-1] == b"-1.00"


def test_a_dict_is_named_after_its_folder(study):
    assert trimnorm.sweep(study, out="runs/first", device="cpu").to_dict()["name"] == "first"
