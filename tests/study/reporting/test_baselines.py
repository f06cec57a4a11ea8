"""`--against`, and that the parts of one report agree whatever the baseline."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.study.reporting.samples import brief, save, summary
from trimnorm.cli.report import report
from trimnorm.errors import UserError
from trimnorm.study.reporting import figures, rankings, tables
from trimnorm.study.reporting.summary import as_json
from trimnorm.study.reporting.verdict import Outcome, findings, judge

STOCK, TWO, FOUR = [80.0, 70.0, 60.0], [82.0, 72.1, 61.9], [85.0, 75.0, 65.1]


def swept():
    return summary(
        brief("stock", STOCK),
        brief("new", TWO, varied={"threshold": 2}),
        brief("new", FOUR, varied={"threshold": 4}),
    )


def test_another_baseline_gets_its_own_files_and_words_and_changes_no_others(tmp_path, capsys):
    report(save(swept(), tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    capsys.readouterr()
    report(tmp_path, against="new threshold=2")

    printed = " ".join(capsys.readouterr().out.split())
    page = tmp_path / "report-against-new_threshold_2.html"
    for text in printed, page.read_text("utf-8"):
        assert "“stock” is worse than “new threshold=2”" in text
        assert "control" not in text
    assert printed.endswith(str(page))
    stored = json.loads((tmp_path / "summary-against-new_threshold_2.json").read_bytes())
    assert stored["baseline"] == "new threshold=2"
    for comparison, values in zip(stored["comparisons"], (STOCK, FOUR), strict=True):
        expected = stats.ttest_rel(values, TWO).confidence_interval(1 - 0.05 / 2)
        assert comparison["differences"]["top1"]["interval"] == pytest.approx(expected)

    assert {path: path.read_bytes() for path in before} == before
    report(tmp_path)
    assert {path: path.read_bytes() for path in before} == before


def swept_anew(folder, study):
    for trial in folder.glob("trial-*"):
        shutil.rmtree(trial)
    return save(study, folder)


def outputs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[rs][eu]*.*")}


@pytest.mark.parametrize("against", [None, "b"])
def test_every_file_of_the_folder_follows_new_results(tmp_path, against):
    def study(values):
        return summary(brief("stock", STOCK), brief("<a>", values), brief("b", FOUR))

    report(save(study(TWO), tmp_path / "used"), against="<a>")
    (tmp_path / "used/summary-against-a.json").unlink()  # the page alone is enough
    report(swept_anew(tmp_path / "used", study([1.0, 2.0, 3.0])), against=against)
    fresh = save(study([1.0, 2.0, 3.0]), tmp_path / "new")
    for baseline in "<a>", against:
        report(fresh, baseline)
    assert outputs(tmp_path / "used") == outputs(tmp_path / "new")


def test_a_comparison_with_an_arm_that_is_gone_is_removed_but_no_user_s_copy(tmp_path):
    report(save(swept(), tmp_path), against="new threshold=2")
    shutil.copy(
        tmp_path / "report-against-new_threshold_2.html", tmp_path / "report-against-x.html"
    )
    (tmp_path / "summary-against-notes.json").write_text("[]")
    report(swept_anew(tmp_path, summary(brief("stock", STOCK), brief("other", TWO))))
    left = {path.name for path in tmp_path.glob("*-against-*")}
    assert left == {"report-against-x.html", "summary-against-notes.json"}


@pytest.mark.parametrize(
    ("name", "problem", "choices"),
    [
        ("nwe", "is no arm", ["stock", "'new threshold=2'", "'new threshold=4'"]),
        ("", "is no arm", ["stock", "'new threshold=2'", "'new threshold=4'"]),
        ("new", "has a list", ["'new threshold=2'", "'new threshold=4'"]),
    ],
)
def test_an_unknown_or_ambiguous_baseline_gets_the_choices(tmp_path, name, problem, choices):
    with pytest.raises(UserError, match=problem) as refusal:
        report(save(swept(), tmp_path), against=name)
    assert str(refusal.value).split("\n  ")[1:] == choices
    assert not list(tmp_path.glob("*.html"))


def test_a_list_of_one_value_needs_only_its_arms_name_and_the_first_arm_is_the_control():
    study = summary(brief("stock", STOCK), brief("new", TWO, varied={"threshold": 2}))
    assert study.compared_with("new").against == "new threshold=2"
    assert study.compared_with("stock") == study


def test_a_baseline_without_results_in_some_settings_is_told_as_such():
    arms = []
    for lr, values in enumerate([TWO, ["diverged"] * 3, ["pending"] * 3]):
        arms += [brief(*pair, condition={"lr": lr}) for pair in (("stock", STOCK), ("new", values))]
    study = summary(*arms).compared_with("new")
    told = [" ".join(one.text for one in findings(study, group)) for group in study.groups]
    assert told[0].startswith("“stock” is worse than “new”")
    assert "which “new” did not. Training diverged for “new” (3 of 3 seeds)" in told[1]
    assert "needs two seeds that both have finished" in told[2]


def test_the_baseline_is_in_every_part_of_a_split_chart_and_keeps_its_line():
    study = summary(*(brief(f"arm{index}", [80.0]) for index in range(12))).compared_with("arm7")
    (group,) = study.groups
    assert [panel.arms[0] for panel in figures.panels(group)] == [(7, group.baseline)] * 2


@st.composite
def studies(draw):
    seeds = draw(st.integers(2, 5))
    noise = st.integers(-100, 100).map(lambda number: number / 100)
    mishap = st.sampled_from([None] * 9 + ["diverged", "failed", "pending"])
    luck = [10 * draw(noise) for _ in range(seeds)]
    arms = []
    for index in range(draw(st.integers(2, 5))):
        level = 70 + 3 * draw(noise)
        arms.append(brief(f"a{index}", [draw(mishap) or level + own + draw(noise) for own in luck]))
    return summary(*arms).compared_with(f"a{draw(st.integers(0, len(arms) - 1))}")


@settings(max_examples=150, derandomize=True, deadline=None)
@given(studies())
def test_verdict_tables_figure_and_ranking_never_disagree(study):
    (group,), metric = study.groups, study.deciding
    cells = [row[1].text for row in rankings.rankings(study, group).rows]
    order = [text.removeprefix("≈ ").split()[0] for text in cells]
    close = {label for label, text in zip(order, cells, strict=True) if text.startswith("≈")}
    bars = {r.label.split()[0]: r.ends for c in figures.intervals(study, group) for r in c.rows}
    rows, stored = tables.differences(study, group).rows[1:], as_json(study)["comparisons"]

    for other, row, comparison in zip(group.others, rows, stored, strict=True):
        outcome, name, baseline = judge(group, other, metric), other.label, group.baseline.label
        settled = outcome in (Outcome.BETTER, Outcome.WORSE)
        assert (row[1].text, comparison["verdict"]) == (outcome.value, outcome.name.lower())
        assert ("best" in row[2].style) == settled
        if not {name, baseline} <= set(order):
            continue
        if settled or outcome is Outcome.UNSTABLE:
            assert (order.index(name) < order.index(baseline)) == (outcome is Outcome.BETTER)
        if outcome is not Outcome.UNSTABLE:
            low, high = bars.get(name) or (0, 0)
            assert (low > 0, high < 0) == (outcome is Outcome.BETTER, outcome is Outcome.WORSE)
            if order[0] in (name, baseline):
                assert bool({name, baseline} & close) != settled


def test_a_gain_that_the_verdict_accepts_is_not_doubted_by_the_ranking():
    gain = [81.0, 71.15, 60.85]
    assert 0.05 / 10 < stats.ttest_rel(gain, STOCK).pvalue < 0.05 / 4  # all pairs; the others
    study = summary(
        brief("stock", STOCK), brief("new", gain), *(brief(n, [1, 2, 3]) for n in "abc")
    )
    (group,) = study.groups
    assert judge(group, group.others[0], study.deciding) is Outcome.BETTER
    assert [row[1].text for row in rankings.rankings(study, group).rows[:2]] == ["new", "stock"]
