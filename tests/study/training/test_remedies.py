"""What an arm can do about bad samples: the guard, and what it is compared with."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.datasets.files import write_coco
from tests.study import own
from tests.study.studies import FAULTY, plan, sweep, train, trials
from trimnorm.common.replica import Replica
from trimnorm.datasets import load_data
from trimnorm.errors import UserError
from trimnorm.study.training.signals import Stopped
from trimnorm.study.training.trained import load_trained
from trimnorm.study.training.trainer import Trainer

GUARD = "arms.control.guard=true"
SPOILED = "data.corrupt_fraction=0.125"
NAN = "data.corrupt_kind=nan"


def trainer(folder, *overrides):
    return Trainer(trials(folder, *overrides)[0], Replica(torch.device("cpu")))


def test_on_clean_data_a_guarded_arm_has_the_control_s_results(tmp_path):
    assert train(tmp_path, GUARD).metrics == train(tmp_path).metrics


def test_the_guard_trains_through_nan_and_the_report_says_what_it_caught(tmp_path):
    arms = "arms.guard.norm=stock", "arms.guard.guard=true", "seeds=[0, 1]"
    _, printed, results = sweep(tmp_path, SPOILED, NAN, *arms)
    assert [trial["status"] for trial in results] == ["diverged"] * 2 + ["finished"] * 2
    assert "“guard” finished with every seed, which “control” did not." in printed
    assert "guard 12.50% 12.50% 0.00% 12.50%" in " ".join(printed.split())
    assert "that the guard caught" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_the_trained_model_keeps_its_guard_and_its_layers_names(tmp_path, precision):
    record = train(tmp_path, SPOILED, GUARD, f"train.precision={precision}")
    model, _ = load_trained(tmp_path / "out" / record.folder)
    inputs, targets, _ = next(load_data(record.config.data, Path()).val_batches(31))
    loss = F.cross_entropy(model(inputs), targets)
    assert loss.item() == pytest.approx(record.metrics["val_loss"], rel=1e-5)
    seen = []
    model.conv1.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    model(1000 * inputs)
    assert seen[0].abs().max() < 20


def test_a_guarded_trial_resumes_to_the_same_bits_and_counts(tmp_path, monkeypatch):
    overrides = *FAULTY, SPOILED, GUARD, "train.update_bn=true"
    unbroken = train(tmp_path, *overrides, out="unbroken")
    monkeypatch.setenv("FAULT", "SIGTERM@3")
    with pytest.raises(Stopped):
        train(tmp_path, *overrides)
    monkeypatch.delenv("FAULT")
    resumed = train(tmp_path, *overrides)
    assert resumed.weights_sha256 == unbroken.weights_sha256
    assert resumed.history == unbroken.history
    counts = {"samples": 64, "flagged": 8, "too_large": 8, "not_finite": 0}
    assert resumed.history[-1]["guarded"] == counts


def test_pretrained_weights_are_calibrated_behind_the_guard(tmp_path):
    torch.save(trainer(tmp_path).model.state_dict(), tmp_path / "start.pt")
    clean, guarded, unguarded = (
        trainer(tmp_path, "model.weights=start.pt", *overrides).model.norm1.running_var.sum()
        for overrides in ([], [SPOILED, GUARD], [SPOILED])
    )
    assert guarded < 3 * clean < unguarded / 100


def test_a_guard_outlasts_the_replacement_of_a_first_layer_that_is_a_norm(tmp_path):
    parts = own.PARTS.replace("nn.Linear(4, hidden),", "nn.BatchNorm1d(4), nn.Linear(4, hidden),")
    overrides = GUARD, SPOILED, NAN, "arms.control.norm=none"
    _, (trial,) = own.sweep(tmp_path, *overrides, parts=parts)
    assert (trial.status, trial.history[-1]["guarded"]["not_finite"]) == ("finished", 8)


def test_a_guard_that_would_see_nothing_is_refused(tmp_path):
    parts = own.PARTS.replace("x[:64]", "x[:64].long()")
    with pytest.raises(UserError, match=r"guard = true takes inputs.*torch\.int64"):
        own.sweep(tmp_path, GUARD, "model.loss=", parts=parts)


@pytest.mark.slow
def test_a_detector_is_guarded_and_its_statistics_re_estimated(tmp_path):
    pytest.importorskip("pycocotools")
    write_coco(tmp_path / "coco", count=4)
    data = "data.name=", f"data.path={tmp_path / 'coco'}", "data.image_size=48", SPOILED, NAN
    model = "model.name=mask-rcnn-slim", "model.width=", "model.args.box_detections_per_img=2"
    record = train(tmp_path, *data, *model, GUARD, "train.steps=1", "train.update_bn=true")
    assert record.status == "finished", record.error
    assert record.history[-1]["guarded"]["not_finite"] == 1


@pytest.mark.parametrize("norm", ["stock", "scaled"])
def test_statistics_are_re_estimated_on_the_sound_samples(tmp_path, norm):
    overrides = "train.update_bn=true", "train.batch_size=64", f"arms.control.norm={norm}"
    subject = trainer(tmp_path, SPOILED, *overrides)
    batch = next(subject.batches(0))
    subject.take_step(batch, 0)
    subject.evaluate()
    sound = batch.inputs[batch.inputs.flatten(1).abs().amax(1) < 20]
    variance = subject.model.conv1(sound).var((0, 2, 3))
    assert len(sound) == 56
    torch.testing.assert_close(subject.model.norm1.running_var, variance)


@pytest.mark.parametrize(("key", "steps"), [("drop_corrupted", 3), ("clip_inputs", 4)])
def test_an_arm_may_drop_or_clip_the_corrupted_samples(tmp_path, key, steps):
    subject = trainer(tmp_path, SPOILED, f"arms.control.{key}=true")
    batches = subject.batches(0)
    assert subject.steps_per_epoch == steps
    assert max(next(batches).inputs.abs().max() for _ in range(steps)) < 3


def test_a_list_of_kinds_shares_its_clean_trials(tmp_path):
    listed = trials(tmp_path, "data.corrupt_fraction=[0, 0.1]", "data.corrupt_kind=[scaled, nan]")
    assert listed[0].folder == listed[1].folder == trials(tmp_path)[0].folder
    assert len({trial.folder for trial in listed}) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([SPOILED, "data.corrupt_kind=x"], "'scaled', 'unscaled', 'sentinel', 'nan'"),
        ([NAN], "corrupt_kind would be ignored"),
        (["train.drop_corrupted=true"], "drop_corrupted would be ignored"),
        (["train.clip_inputs=true"], "clip_inputs would be ignored"),
        ([SPOILED, NAN, "data.corrupt_scale=3"], "corrupt_scale is read by"),
        (["arms.control.norm=group", "arms.control.update_bn=true"], "update_bn would be ignored"),
    ],
)
def test_a_key_that_is_wrong_or_idle_is_refused(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        plan(tmp_path, *overrides)
