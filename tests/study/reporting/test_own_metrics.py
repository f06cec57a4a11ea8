import csv
import io
from dataclasses import replace
from pathlib import Path

import pytest

from tests.study.reporting.samples import brief, summary
from trimnorm.study.reporting.contents import contents
from trimnorm.study.reporting.result import StudySummary
from trimnorm.study.reporting.summary import as_csv, as_json
from trimnorm.study.reporting.verdict import findings
from trimnorm.study.schema import OwnMetric
from trimnorm.tasks.metrics import VAL_LOSS, Metric
from trimnorm.tasks.supervised import TOP1

NAME = "missed/$_"


def study(stock, new, judge_by=NAME):
    """The new arm has the better accuracy."""

    def measured(name, accuracies, missed):
        for one, value in zip(brief(name, accuracies), missed, strict=True):
            scores = one.metrics | {NAME: value}
            line = {"kind": "eval", "step": 1, "epoch": 1, **scores}
            yield replace(one, metrics=scores, history=[line])

    arms = measured("stock", [80, 70, 60], stock), measured("new", [82, 72.1, 61.9], new)
    return summary(*arms, metrics={NAME: OwnMetric("own:missed", False)}, judge_by=judge_by)


def told(results):
    return " ".join(str(StudySummary(results, Path())).split())


def test_judge_by_decides_in_the_metrics_own_direction():
    results = study([3, 4, 5], [5, 6.1, 6.9])
    assert f"“new” is worse than “stock”: {NAME} +2.000 (" in told(results)
    assert "new 3 72.00 ± 10.05" in told(results)
    (comparison,) = as_json(results)["comparisons"]
    assert (comparison["metric"], comparison["verdict"]) == (NAME, "worse")
    shown = contents(results)
    assert shown.charts["differences"][0].x_title == f"{NAME} minus the control's (left is better)"
    ((_, ranking),) = shown.tables["rankings"]
    assert [cell.text for cell in ranking.headings] == ["Rank", NAME, "Top-1 accuracy"]
    assert [cell.text for cell in ranking.rows[0]] == ["1", "stock", "new"]


def test_a_difference_has_the_decimals_of_its_interval():
    assert f"{NAME} +0.333 (95% interval −2.535 to +3.202" in told(study([3, 4, 5], [4, 3, 6]))


def test_an_own_metric_that_does_not_decide_is_shown_everywhere():
    results = study([-3, 0, 5], [5, 6, 7], judge_by=None)
    assert "“new” is better than “stock”: top-1" in told(results)
    assert "new 3 6.000 ± 1.000" in told(results)
    assert as_json(results)["trials"][0]["metrics"][NAME] == -3
    assert next(csv.DictReader(io.StringIO(as_csv(results))))[NAME] == "-3"
    assert ("curves", NAME) in [chart.name for chart in contents(results).charts["curves"]]


@pytest.mark.parametrize(
    ("stock", "new", "words"),
    [
        ([3, 4, 5], [1, 2.1, None], "“new” (1 of 3 seeds)"),
        ([None] * 3, [None] * 3, "“stock” (3 of 3 seeds) and “new” (3 of 3 seeds)"),
    ],
)
def test_a_deciding_metric_without_a_value_is_told_and_not_replaced(stock, new, words):
    results = study(stock, new)
    assert f"The final {NAME} was not finite for {words}" in told(results)
    assert "better" not in told(results)
    assert contents(results).tables["final"]


def test_figures_keep_their_digits_and_no_zero_has_a_minus():
    own = Metric("auc", "auc", higher_is_better=True, own=True)
    assert own.write_mean([0.9981, 0.9989]) == "0.9985 ± 0.0006"
    assert own.write_mean([1234, 1236]) == "1,235.0 ± 1.4"
    assert TOP1.write_interval((-0.004, 1.2)) == "−0.004 to +1.20"
    assert (TOP1.write(-1e-14, "+"), VAL_LOSS.write(-0.0, "+")) == ("+0.00", "+0.000")


def test_a_metric_without_a_value_is_not_taken_for_failed_training():
    results = study([3, 4, 5], [1, 2.1, None])
    ((_, differences),) = contents(results).tables["differences"]
    assert differences.rows[1][1].text == "not finite"
    assert [finding.tag for finding in findings(results, results.groups[0])] == ["not finite"]
    assert "needs two seeds with a value in both" in told(study([None] * 3, [None] * 3))


def test_the_judged_metric_leads_the_final_table_and_the_settings_say_what_it_is():
    tables = contents(study([3, 4, 5], [5, 6, 7])).tables
    assert tables["final"][0][1].headings[2].text == NAME
    settings = {name.text: text.text for name, text in tables["settings"][0][1].rows}
    assert settings[f"[metrics.{NAME}]"] == "function=own:missed, higher_is_better=false"
    assert settings["Verdict"] == f"judge_by={NAME}"
