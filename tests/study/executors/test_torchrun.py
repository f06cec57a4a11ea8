import socket
from pathlib import Path

import pytest
import torch.nn.functional as F

import trimnorm
from tests.study.executors.commands import Command, sweep_arguments
from tests.study.studies import FAULTY, FILTERED, sweep
from trimnorm.datasets import load_data
from trimnorm.study.store.records import load_study
from trimnorm.study.training.trained import load_trained

pytestmark = pytest.mark.slow

AS_DOCUMENTED = ("-m", "trimnorm")
# Ranks forked from the launcher need not import torch again.
FORKED = (
    "--start-method=fork",
    "--run-path",
    str(Path(trimnorm.__file__).with_name("__main__.py")),
)


def torchrun(folder, overrides, fault="", program=FORKED):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *program]
    return Command(
        "torch.distributed.run", launch + sweep_arguments(folder, overrides), fault
    ).finish()


def test_two_ranks_train_one_trial_and_evaluate_it_exactly(tmp_path):
    overrides = (*FILTERED, "arms.stock.norm=stock", "train.sync_norm=[true, false]")
    # Weighted by each sample's place, so that one out of order shows too.
    placed = "(outputs.gather(1, targets[:, None])[:, 0].cumsum(0)).sum()"
    (tmp_path / "mine.py").write_text(f"def placed(outputs, targets): return {placed}")
    overrides += ("metrics.placed={function = 'mine:placed', higher_is_better = true}",)
    code, printed = torchrun(tmp_path, overrides, program=AS_DOCUMENTED)
    assert code == 0, printed
    sweep(tmp_path, *overrides, out="alone")
    spread, alone = (load_study(tmp_path / out).trials for out in ("out", "alone"))

    inputs, targets, _ = next(load_data(spread[0].config.data, Path()).val_batches(31))
    for two, one in zip(spread, alone, strict=True):
        assert two.folder != one.folder
        same = two.metrics["train_loss"] == pytest.approx(one.metrics["train_loss"], rel=2e-5)
        assert same == two.condition["sync_norm"]
        # 31 samples do not divide by two ranks, and none may be repeated or dropped.
        trained, _ = load_trained(tmp_path / "out" / two.folder)
        logits = trained(inputs)
        assert two.metrics["val_loss"] == pytest.approx(F.cross_entropy(logits, targets).item())
        assert two.metrics["top1"] == pytest.approx(100 * (logits.argmax(1) == targets).sum() / 31)
        expected = sum((31 - row) * logits[row, targets[row]].item() for row in range(31))
        assert two.metrics["placed"] == pytest.approx(expected, rel=1e-4)


def test_ranks_stop_together_and_resume_to_the_same_bits(tmp_path):
    # The twin is the same trial under another name, and is never interrupted.
    guarded = "train.guard=true", "data.corrupt_fraction=0.1"
    guarded += "train.step_guard=true", "train.compress=8"
    overrides = (*FAULTY, *guarded, "arms.twin.norm=stock")
    code, printed = torchrun(tmp_path, overrides, fault="SIGTERM@3")
    assert code != 0
    assert "Stopped" in printed
    assert [trial.steps for trial in load_study(tmp_path / "out").trials] == [3, 0]
    code, printed = torchrun(tmp_path, overrides)
    assert code == 0, printed
    resumed, unbroken = load_study(tmp_path / "out").trials
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.history == unbroken.history


def test_a_crash_on_one_rank_is_recorded_and_the_next_run_takes_the_others_first(tmp_path):
    overrides = (*FAULTY, "arms.short.norm=stock", "arms.short.steps=2")
    for expected in (["failed", "pending"], ["failed", "finished"]):
        code, printed = torchrun(tmp_path, overrides, fault="raise-on-rank-1@3")
        trials = load_study(tmp_path / "out").trials
        assert code != 0
        assert [trial.status for trial in trials] == expected, printed
        assert trials[0].error == "RuntimeError: a planted fault"
