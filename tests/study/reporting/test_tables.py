from tests.study.reporting.samples import arm, detector, summary
from trimnorm.study.reporting import rankings, tables


def texts(table):
    return [[cell.text for cell in row] for row in table.rows]


def test_final_figures_leave_out_seeds_that_did_not_finish():
    study = summary(arm("control", [80.0, 84.0, "diverged"]), arm("new", ["failed"] * 3))
    table = tables.final_figures(study.groups[0], [study.deciding])
    assert texts(table) == [["control", "2 of 3", "82.00 ± 2.83"], ["new", "0 of 3", "–"]]


def test_steps_say_in_how_many_seeds_the_controls_loss_was_reached():
    study = summary(arm("control", [70.0] * 2), arm("mixed", [90.0, 50.0]), arm("bad", [50.0] * 2))
    control, mixed, bad = (row[-1] for row in tables.differences(study, study.groups[0]).rows)
    assert int(mixed.text) < int(control.text) <= 400
    assert (mixed.detail, bad.text) == ("in 1 of 2 seeds", "not reached")


def test_filtered_shares_are_averaged_over_seeds_and_set_beside_a_gaussians():
    study = summary(arm("control", [80.0] * 3), arm("new", [80.0] * 3, varied={"threshold": 2}))
    assert texts(tables.filtered_shares(study.groups[0])) == [
        ["norm1", "2.000%"],
        ["norm2", "0.000%"],
        ["A Gaussian, to compare", "4.550%"],
    ]


def test_rankings_put_the_best_first_and_mark_what_seeds_cannot_separate():
    study = summary(
        arm("control", [50.0, 50.1, 50.2]),
        arm("close", [79.0, 81.0, 79.0]),
        arm("best", [80.0, 80.2, 80.1]),
    )
    table = rankings.rankings(study, study.groups[0])
    for column in (1, 3):  # a loss and an accuracy
        assert [row[column] for row in texts(table)] == ["best", "≈ close", "control"]


def test_our_ranking_beside_the_papers_covers_the_papers_arms_only():
    order = [{"arm": "scaled", "settings": {"target_std": 2}}, {"arm": "control", "settings": {}}]
    study = summary(
        arm("control", [70.0]),
        arm("scaled", [60.0], varied={"target_std": 2.0}),
        arm("scaled", [90.0], varied={"target_std": 16.0}),
        paper={"source": "A paper", "rankings": [{"metric": "top1", "order": order}]},
    )
    (table,) = rankings.rankings_beside_the_paper(study, study.groups[0])
    assert [heading.text for heading in table.headings] == ["Rank", "Ours", "The paper's"]
    assert texts(table) == [
        ["1", "control", "scaled target_std=2.0"],
        ["2", "≈ scaled target_std=2.0", "control"],
    ]


def test_the_papers_figures_meet_ours_at_the_same_step():
    figures = [
        {"arm": "control", "settings": {}, "step": step, "metrics": {"seg_ap": ap}}
        for step, ap in [(200, 23.87), (None, 36.47), (50_000, 1.5)]
    ]
    study = summary([detector("control", 0, 30)], paper={"source": "A paper", "figures": figures})
    table = rankings.figures_beside_the_paper(study, study.groups[0])
    assert table.headings[2].text == "Mask AP (%), the paper's"
    assert texts(table) == [
        ["control, step 200", "15.00", "23.87"],
        ["control", "30.00", "36.47"],
        ["control, step 50,000", "–", "1.50"],
    ]


def test_detection_is_tabled_at_each_evaluation():
    study = summary([detector("control", 0, 30)])
    assert texts(tables.by_step(study, study.groups[0])) == [
        ["200", "control", "18.00", "38.00", "15.00", "35.00"],
        ["400", "control", "33.00", "53.00", "30.00", "50.00"],
    ]
