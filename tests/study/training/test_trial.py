import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.datasets.files import write_coco
from tests.study.studies import FAULTY, FILTERED, train, trials
from trimnorm.common.replica import Replica
from trimnorm.datasets import load_data
from trimnorm.errors import UserError
from trimnorm.models import build_model
from trimnorm.study.arms.norms import NORMS
from trimnorm.study.executors import local
from trimnorm.study.store.folder import lock_folder
from trimnorm.study.store.records import load_trial
from trimnorm.study.training import loop
from trimnorm.study.training.journal import Journal, take_mean
from trimnorm.study.training.runtime import repeatable
from trimnorm.study.training.signals import Stopped
from trimnorm.study.training.trained import load_trained
from trimnorm.study.training.trainer import Trainer
from trimnorm.study.training.trial import run_trial

CPU = torch.device("cpu")


def checkpoint_of(tmp_path, record):
    return torch.load(tmp_path / "out" / record.folder / "checkpoint.pt", weights_only=True)


def test_a_trial_gives_the_weights_of_a_plain_torch_loop(tmp_path):
    overrides = ("train.weight_decay=0.01", "train.clip_norm=0.5")
    record = train(tmp_path, *overrides)
    start = Trainer(record, Replica(CPU))
    model = start.model
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for epoch in range(2):
        losses = []
        for inputs, targets, _ in start.data.train_batches(16, seed=0, epoch=epoch):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(inputs), targets))
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
    torch.testing.assert_close(checkpoint_of(tmp_path, record)["model"], model.state_dict())

    inputs, targets, _ = next(start.data.val_batches(31))
    logits = model.eval()(inputs)
    ranks = (logits > logits.gather(1, targets[:, None])).sum(1)
    assert record.metrics == pytest.approx(
        {
            "train_loss": torch.stack(losses).mean().item(),
            "val_loss": F.cross_entropy(logits, targets).item(),
            "top1": 100 * (ranks < 1).sum().item() / 31,
            "top5": 100 * (ranks < 5).sum().item() / 31,
        },
        rel=1e-5,
    )
    assert (record.status, record.steps, record.backend) == ("finished", 8, None)
    assert record.environment["torch"] == torch.__version__


def test_arms_share_their_start_and_their_data_within_a_seed(tmp_path):
    overrides = ("seeds=[0, 1]", "arms.other.norm=noisy")
    control, other_seed, noisy, _ = (Trainer(t, Replica(CPU)) for t in trials(tmp_path, *overrides))
    assert torch.equal(control.model.fc.weight, noisy.model.fc.weight)
    assert not torch.equal(control.model.fc.weight, other_seed.model.fc.weight)
    noisy.take_step(next(noisy.batches(0)), 0)
    assert torch.equal(next(control.batches(5)).inputs, next(noisy.batches(5)).inputs)
    assert not torch.equal(next(control.batches(5)).inputs, next(other_seed.batches(5)).inputs)


@pytest.mark.parametrize("norm", NORMS)
def test_every_norm_trains_and_loads_back(tmp_path, norm):
    record = train(tmp_path, f"arms.control.norm={norm}")
    assert record.status == "finished", record.error
    assert (record.backend is not None) == (
        norm in ("filtered", "scaled", "twin", "filtered-group")
    )
    assert ("filtered" in record.history[-1]) == norm.startswith("filtered")
    trained, preprocess = load_trained(tmp_path / "out" / record.folder)
    inputs, targets, _ = next(load_data(record.config.data, Path()).val_batches(31))
    loss = F.cross_entropy(trained(inputs), targets)
    assert loss.item() == pytest.approx(record.metrics["val_loss"], rel=1e-5)
    assert preprocess(Image.new("RGB", (50, 40))).shape == (1, 28, 28)


def test_the_filtered_share_is_that_of_the_layer_s_input(tmp_path):
    record = train(tmp_path, *FILTERED, "train.steps=1")
    start = Trainer(record, Replica(CPU))
    x = start.model.conv1(next(start.batches(0)).inputs).double()
    variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    share = ((x - mean).abs() > 2 * (variance + 1e-5).sqrt()).double().mean().item()
    assert record.history[-1]["filtered"]["norm1"] == pytest.approx(share, rel=1e-3)


@pytest.mark.parametrize("setting", ["precision=bfloat16", "precision=float16", "optimizer=adamw"])
def test_a_training_option_changes_the_run_but_not_its_first_loss(tmp_path, setting):
    plain, record = train(tmp_path, *FILTERED), train(tmp_path, *FILTERED, f"train.{setting}")
    assert record.status == "finished", record.error
    assert record.weights_sha256 != plain.weights_sha256
    assert record.history[0]["loss"] == pytest.approx(plain.history[0]["loss"], rel=0.01)


@pytest.mark.parametrize("asked", [False, True])
def test_activations_are_channels_last_only_when_asked(tmp_path, asked):
    (trial,) = trials(tmp_path, f"train.channels_last={str(asked).lower()}")
    trainer = Trainer(trial, Replica(CPU))
    seen = []
    trainer.model.norm2.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    trainer.take_step(next(trainer.batches(0)), 0)
    assert seen[0].is_contiguous(memory_format=torch.channels_last) == asked


def test_a_compiled_trial_trains_through_the_compiler_and_saves_plain_keys(tmp_path, monkeypatch):
    graphs = []

    def backend(graph, _):  # Inductor would take half a minute
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    plain, compiled = train(tmp_path, *FILTERED), train(tmp_path, *FILTERED, "train.compile=true")
    assert len(graphs) == 1, compiled.error
    torch.testing.assert_close(*(checkpoint_of(tmp_path, r)["model"] for r in (plain, compiled)))


def test_evaluation_happens_at_the_chosen_steps_and_at_the_end(tmp_path):
    record = train(tmp_path, "train.eval_every=0", "train.eval_at=[3, 1000]")
    assert [line["step"] for line in record.history if line["kind"] == "eval"] == [3, 8]


def test_a_detector_is_scored_by_ap_at_the_chosen_steps(tmp_path):
    pytest.importorskip("pycocotools")
    write_coco(tmp_path / "coco", count=2)
    data = ("data.name=", f"data.path={tmp_path / 'coco'}", "data.image_size=48")
    model = ("model.name=mask-rcnn-slim", "model.width=", "model.args.box_detections_per_img=2")
    schedule = ("train.lr=1e-4", "train.eval_every=0", "train.eval_at=[1]")
    record = train(tmp_path, *FILTERED, *data, *model, *schedule)
    assert record.status == "finished", record.error
    assert list(record.metrics) == ["train_loss", "box_ap", "box_ap50", "seg_ap", "seg_ap50"]
    assert [line["step"] for line in record.history if "seg_ap" in line] == [1, 2]


def test_pretrained_weights_are_calibrated_for_the_arm(tmp_path):
    first = train(tmp_path)
    torch.save(checkpoint_of(tmp_path, first)["model"], tmp_path / "start.pt")
    record = trials(tmp_path, *FILTERED, "model.weights=start.pt", "train.batch_size=64")[0]
    trainer = Trainer(record, Replica(CPU))
    stock = build_model(record.config.model, trainer.data.info, tmp_path).eval()
    inputs = next(trainer.batches(0)).inputs
    torch.testing.assert_close(trainer.model(inputs), stock(inputs), rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "extra",
    [FILTERED, ("arms.control.norm=noisy", "train.optimizer=adamw", "train.precision=float16")],
)
@pytest.mark.parametrize("fault", ["SIGTERM@3", "SIGINT@6", "SIGTERM@8"])
def test_a_stopped_trial_resumes_to_the_same_bits(tmp_path, monkeypatch, fault, extra):
    unbroken = train(tmp_path, *FAULTY, *extra, out="unbroken")
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(Stopped):
        train(tmp_path, *FAULTY, *extra)
    assert checkpoint_of(tmp_path, unbroken)["journal"]["step"] == int(fault[-1])
    monkeypatch.delenv("FAULT")
    resumed = train(tmp_path, *FAULTY, *extra)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.history == unbroken.history
    assert resumed.backend == unbroken.backend


def test_a_crash_is_recorded_and_the_next_run_goes_on_from_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setenv("FAULT", "raise@7")
    failed = train(tmp_path, *FAULTY)
    assert (failed.status, failed.error) == ("failed", "RuntimeError: a planted fault")
    assert checkpoint_of(tmp_path, failed)["journal"]["step"] == 6
    resumed = train(tmp_path, *FAULTY)  # too few steps are left to meet the fault again
    assert (resumed.status, resumed.error) == ("finished", None)
    assert not (tmp_path / "out" / resumed.folder / "traceback.txt").exists()
    monkeypatch.delenv("FAULT")
    assert resumed.history == train(tmp_path, *FAULTY, out="unbroken").history


def test_a_diverged_trial_stops_early_with_null_metrics(tmp_path):
    record = train(tmp_path, "arms.control.norm=none", "train.lr=1e20", "train.epochs=20")
    assert record.status == "diverged"
    assert record.steps < 8
    assert record.metrics == dict.fromkeys(["train_loss", "val_loss", "top1", "top5"])


def test_in_float16_one_overflow_is_not_divergence():
    journal = Journal()
    journal.add_losses([1.0, float("inf"), 3.0], patience=2, window=10)
    assert (journal.diverged, take_mean(journal.since_log)) == (False, 2.0)
    journal.add_losses([float("nan")] * 3, patience=2, window=10)
    assert journal.diverged


def test_a_full_disk_at_any_write_damages_nothing(tmp_path, monkeypatch):
    unbroken = train(tmp_path, out="unbroken")
    for failing_write in range(6):
        room = iter(range(failing_write))

        def fsync(_, room=room):
            if next(room, None) is None:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        out = f"out{failing_write}"
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            with pytest.raises(UserError, match="No space left"):
                train(tmp_path, out=out)
        assert not list((tmp_path / out).glob("*/*.partial"))
        resumed = train(tmp_path, out=out)
        assert resumed.weights_sha256 == unbroken.weights_sha256
        assert resumed.history == unbroken.history


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "is damaged"),
        (lambda path: torch.save({"format_version": 99}, path), "upgrade trimnorm"),
    ],
)
def test_an_unreadable_checkpoint_is_named_and_left_alone(tmp_path, damage, message):
    folder = tmp_path / "out" / train(tmp_path).folder
    (folder / "trial.json").unlink()
    damage(folder / "checkpoint.pt")
    content = (folder / "checkpoint.pt").read_bytes()
    with pytest.raises(UserError, match=message):
        train(tmp_path)
    assert (folder / "checkpoint.pt").read_bytes() == content


def test_a_trial_that_another_sweep_holds_is_not_touched(tmp_path):
    (trial,) = trials(tmp_path)
    with lock_folder(tmp_path / "out" / trial.folder):
        assert run_trial(tmp_path / "out", trial, wait=False) == "running"
    assert load_trial(tmp_path / "out", trial).status == "pending"


def test_a_sweep_without_workers_takes_the_free_trials_before_it_waits(tmp_path):
    folder, (held, free) = tmp_path / "out", trials(tmp_path, "seeds=[0, 1]")
    with ThreadPoolExecutor(1) as pool, lock_folder(folder / held.folder):
        pool.submit(local.run_here, folder, [held, free], device="cpu", threads=1)
        for _ in range(600):
            if (status := load_trial(folder, free).status) == "finished":
                break
            time.sleep(0.1)
    assert (status, load_trial(folder, held).status) == ("finished", "finished")


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_on_only_when_asked_for_and_only_for_the_trial(tf32):
    def settings():
        return (
            torch.backends.cudnn.allow_tf32,
            torch.backends.cuda.matmul.allow_tf32,
            torch.are_deterministic_algorithms_enabled(),
        )

    before = settings()
    with repeatable(CPU, threads=1, tf32=tf32):
        assert settings() == (tf32, tf32, True)
    assert settings() == before
