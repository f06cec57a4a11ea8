import re

import pytest
import torch

from tests.study import own
from tests.study.own import METRIC, PARTS, WORST
from trimnorm.errors import UserError
from trimnorm.study.store.records import load_study
from trimnorm.study.training.trained import load_trained


def metric(body):
    return f"import torch\n\ndef worst(outputs, targets):\n    {body}\n"


def test_metrics_are_those_of_the_trained_model_on_the_whole_validation_set(tmp_path):
    printed, (trial,) = own.sweep(tmp_path, WORST)
    exec(PARTS, parts := {})
    x, y = parts["data"]()[1].tensors  # 23 samples: a batch of 16, and one of 7
    model, _ = load_trained(tmp_path / "out" / trial.folder)
    errors, y = (model(x) - y).detach().double(), y.double()
    expected = {
        "worst": errors.abs().max().item(),
        "mae": errors.abs().mean().item(),
        "r2": 100 * (1 - errors.square().mean() / y.var(correction=0)).item(),
    }
    assert {key: trial.metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert [line["step"] for line in trial.history if "worst" in line] == [4, 8]
    assert f"worst {trial.metrics['worst']:#.4g}" in printed


def test_a_metric_leaves_the_training_as_it_was(tmp_path):
    _, (plain,) = own.sweep(tmp_path)
    _, (scored,) = own.sweep(tmp_path, WORST, metric=metric("return targets.normal_().sum()"))
    assert (scored.weights_sha256, scored.metrics["mae"]) == (
        plain.weights_sha256,
        plain.metrics["mae"],
    )


def test_how_a_metric_is_judged_trains_nothing_again(tmp_path):
    own.sweep(tmp_path, WORST)
    printed, _ = own.sweep(tmp_path, WORST, "metrics.worst.higher_is_better=true", "judge_by=worst")
    study = load_study(tmp_path / "out")
    assert "0 of 1 trials to run" in printed
    assert study.judge_by == "worst"
    assert [(m.key, m.title, m.direction) for m in study.own_metrics] == [("worst", "worst", 1)]


def test_an_edited_metric_is_measured_anew(tmp_path):
    own.sweep(tmp_path, WORST, metric=metric("return 1"))
    printed, (trial,) = own.sweep(tmp_path, WORST, metric=metric("return 2"))
    assert trial.metrics["worst"] == 2
    assert "trials of other settings, data or code (1)" in printed


@pytest.mark.parametrize("name", ["filter", "self", "loss", "precision", "a|b $5_<i>", "Épée"])
def test_any_free_name_is_stored_and_read_back(tmp_path, name):
    table = f"metrics={{'{name}' = {{function = 'metric:worst', higher_is_better = true}}}}"
    _, (trial,) = own.sweep(tmp_path, table, "train.epochs=1")
    assert trial.metrics[name] > 0


def test_a_value_that_is_not_finite_is_null_and_said_to_be(tmp_path):
    printed, (trial,) = own.sweep(tmp_path, WORST, metric=metric("return float('nan')"))
    assert (trial.status, trial.metrics["worst"]) == ("finished", None)
    assert "worst not finite" in printed


def test_a_diverged_trial_has_no_value(tmp_path):
    _, (trial,) = own.sweep(tmp_path, WORST, "train.lr=1e30")
    assert (trial.status, trial.metrics["worst"]) == ("diverged", None)


def test_an_error_that_may_pass_with_training_fails_only_its_trial(tmp_path):
    _, (trial,) = own.sweep(tmp_path, WORST, metric=metric("return 1 / 0"))
    assert trial.status == "failed"
    assert 'metrics.worst.function "metric:worst" raised ZeroDivisionError' in trial.error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (metric("return output.sum()"), r"raised NameError.*metric\.py, line 4"),
        (metric("return outputs - targets"), r"returned values of shape \(23, 1\)"),
        (metric("print()"), "returned None"),
        (metric("return (outputs[:, 0] - targets).sum"), "returned <built-in"),
        (METRIC.replace("outputs, targets", "model"), r"called with \(outputs, targets\)"),
        (METRIC.replace("worst", "wurst"), 'did you mean "wurst"'),
        (METRIC.replace("outputs", "y_true"), "takes y_true first"),
    ],
)
def test_a_faulty_metric_is_refused_before_any_training(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        own.sweep(tmp_path, WORST, metric=text)
    own.assert_untrained(tmp_path)


def test_judging_by_what_is_not_measured_is_refused_before_and_after_training(tmp_path):
    message = 'judge_by is "top1".*choose one of train_loss, val_loss, mae, r2'
    with pytest.raises(UserError, match=message):
        own.sweep(tmp_path, "judge_by=top1")
    own.assert_untrained(tmp_path)
    own.sweep(tmp_path, "judge_by=r2")
    with pytest.raises(UserError, match=message):
        own.sweep(tmp_path, "judge_by=top1")
    assert load_study(tmp_path / "out").judge_by == "r2"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["metrics.worst.higher_is_better="], "has no higher_is_better"),
        (["metrics.worst.function="], "has no function"),
        (["metrics.worst.higher_is_better=yes"], "must be of type boolean"),
        (["metrics.worst.functoin=a:b"], 'did you mean "function"'),
        (["metrics.worst=metric:worst"], "must be a table"),
        (["judge_by=wurst"], 'did you mean "worst"'),
        (["metrics.judge_by=worst"], "belongs at the top of the file"),
        (["metrics.worst.judge_by=worst"], "belongs at the top of the file"),
        ([WORST.replace("metrics.worst", "metrics.mae")], "a column named mae"),
        ([WORST.replace("metrics.worst", "metrics.step")], "a column named step"),
        ([WORST.replace("metrics.worst", "metrics.seed")], "a column named seed"),
        ([WORST.replace("metrics.worst", "metrics.lr"), "train.lr=[1, 2]"], "a column named lr"),
        (
            ['metrics={"a\\nb" = {function = "a:b", higher_is_better = true}}'],
            "printable characters",
        ),
    ],
)
def test_a_mistake_in_the_tables_is_refused_with_its_key(tmp_path, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        own.plan(tmp_path, WORST, *overrides)


def test_a_column_against_a_row_of_targets_gets_no_verdict(tmp_path):
    with pytest.raises(UserError, match=r"shape \(16, 1\) with targets of shape \(16,\)"):
        own.sweep(tmp_path, parts=PARTS.replace(", keepdim=True", ""))
    own.assert_untrained(tmp_path)


def test_a_later_arm_whose_outputs_broadcast_stops_the_first(tmp_path):
    with pytest.raises(UserError, match=r"shape \(16, 3\) with targets of shape \(16, 1\)"):
        own.sweep(tmp_path, "arms.wide={norm = 'stock', model.args.outputs = 3}")
    own.assert_untrained(tmp_path)


def test_metrics_see_float32_outside_mixed_precision(tmp_path):
    body = "return (outputs.T @ targets).dtype == outputs.dtype == torch.float32"
    _, (trial,) = own.sweep(tmp_path, WORST, "train.precision=bfloat16", metric=metric(body))
    assert trial.metrics["worst"] == 1
    assert not torch.is_autocast_enabled("cpu")


def test_a_regression_prints_its_mae_and_r2(tmp_path):
    told, (trial,) = own.sweep(tmp_path)
    assert "Mean absolute error  R² (%)" in told
    assert f" {trial.metrics['mae']:.3f} " in told
