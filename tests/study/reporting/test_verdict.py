import pytest

from tests.study.reporting.samples import arm, detector, summary, trial
from trimnorm.study.reporting.verdict import Outcome, caveat, findings, judge, obstacle, progress
from trimnorm.tasks.metrics import Metric

CONTROL = [80.0, 70.0, 60.0]


def told(study, group=0):
    return findings(study, study.groups[group])


@pytest.mark.parametrize(
    ("accuracies", "outcome", "words"),
    [
        ([82.0, 72.1, 61.9], Outcome.BETTER, "better than “control”: top-1 accuracy +2.00 points"),
        ([78.0, 68.1, 57.9], Outcome.WORSE, "worse than “control”: top-1 accuracy −2.00 points"),
        ([90.0, 71.0, 59.0], Outcome.UNDECIDED, "can't separate “new” from “control”"),
        ([81.5, 70.5, 59.5], Outcome.UNDECIDED, "that size would take about 34 seeds in all."),
        ([81.0, 70.01, 59.0], Outcome.UNDECIDED, "would take over 1,000 seeds"),
        ([80.1, 70.2, 59.7], Outcome.UNDECIDED, "They tie on average"),
        (CONTROL, Outcome.IDENTICAL, "the same top-1 accuracy"),
        ([80.1, 70.1, 60.1], Outcome.UNDECIDED, "no spread to judge by"),
        ([90.0, 80.01, "diverged"], Outcome.UNSTABLE, "diverged for “new” (1 of 3 seeds)"),
        ([90.0, "failed", "running"], Outcome.TOO_FEW, "needs two seeds"),
    ],
)
def test_verdict_says_what_the_seeds_allow(accuracies, outcome, words):
    (finding,) = told(summary(arm("control", CONTROL), arm("new", accuracies)))
    assert finding.outcome is outcome
    assert words in finding.text


def test_one_seed_claims_nothing_however_large_the_gap():
    study = summary(arm("control", [10.0]), arm("new", [90.0]))
    assert told(study) == []
    assert "claims nothing" in obstacle(study)
    assert not caveat(study)


def test_a_gain_that_stands_alone_is_lost_among_many_arms():
    gain = arm("new", [81.0, 71.3, 60.7])
    crowd = [arm(f"other{index}", [81.0, 69.0, 60.0]) for index in range(18)]
    assert told(summary(arm("control", CONTROL), gain))[0].outcome is Outcome.BETTER
    (finding,) = told(summary(arm("control", CONTROL), gain, *crowd))
    assert finding.outcome is Outcome.UNDECIDED
    assert "14 more arms" in finding.text
    assert "their size: about 6 for “new”, over 1,000 for “other0”" in finding.text


def test_in_a_crowd_an_arm_without_spread_gets_no_count_of_seeds():
    crowd = [arm(f"other{index}", [81.0, 69.0, 60.5]) for index in range(4)]
    (finding,) = told(summary(arm("control", CONTROL), arm("flat", [81.0, 71.0, 61.0]), *crowd))
    assert "no spread to judge “flat” by" in finding.text
    assert "for “flat”" not in finding.text


def test_many_better_arms_share_a_sentence_that_names_the_widest_gap():
    gains = [arm(f"plus{k}", [80.0 + k, 70.01 + k, 60.0 + k]) for k in (1, 2, 5, 3, 4)]
    (finding,) = told(summary(arm("control", CONTROL), *gains))
    assert "widest for “plus5”: top-1 accuracy +5.00" in finding.text


def test_arms_are_compared_within_each_value_of_a_list():
    clean, corrupted = {"corrupt_fraction": 0.0}, {"corrupt_fraction": 0.01}
    study = summary(
        arm("control", CONTROL, condition=clean),
        arm("new", [80.5, 69.0, 60.2], condition=clean),
        arm("control", [20.0, 21.0, 22.0], condition=corrupted),
        arm("new", [50.0, 50.0, 53.0], condition=corrupted),
    )
    assert [group.title.split()[0] for group in study.groups] == ["Clean", "Corrupted"]
    assert told(study, 0)[0].outcome is Outcome.UNDECIDED
    assert told(study, 1)[0].outcome is Outcome.BETTER
    assert "depends on the network" in caveat(study)


def test_a_diverged_control_is_reported():
    texts = [f.text for f in told(summary(arm("control", ["diverged"] * 3), arm("new", CONTROL)))]
    assert "Training diverged for “control” (3 of 3 seeds)." in texts


def test_a_detector_is_judged_by_mask_ap():
    control = [detector("control", seed, ap) for seed, ap in enumerate([30, 31, 32])]
    new = [detector("new", seed, ap) for seed, ap in enumerate([35, 36.1, 36.9])]
    assert "mask AP +5.00 points" in told(summary(control, new))[0].text


def test_without_accuracy_a_lower_validation_loss_is_better():
    def regression(name, losses):
        return [
            trial(name, seed, metrics={"val_loss": loss, "top1": None}, history=[])
            for seed, loss in enumerate(losses)
        ]

    (finding,) = told(summary(regression("control", [3, 4, 5]), regression("new", [2, 3.1, 3.9])))
    assert finding.outcome is Outcome.BETTER
    assert "validation loss −1.000 (" in finding.text


def test_progress_counts_what_did_not_finish():
    assert progress(summary(arm("control", CONTROL))) == ""
    ended = progress(summary(arm("control", [80.0, "diverged", "failed"])))
    assert ended == "1 of 3 trials finished; 1 diverged, 1 failed."
    assert "unfinished" in progress(summary(arm("control", [80.0, "pending"])))


def test_a_seed_that_ends_on_no_finite_loss_counts_against_its_arm():
    def regression(name, losses):
        return [
            trial(name, seed, metrics={"val_loss": loss}, history=[])
            for seed, loss in enumerate(losses)
        ]

    (finding,) = told(summary(regression("control", [3, 4, 5]), regression("new", [1, 2.01, None])))
    assert finding.outcome is Outcome.UNSTABLE
    assert "(1 of 3 seeds)" in finding.text


def test_an_arm_that_diverges_along_with_the_control_is_named_too():
    study = summary(arm("control", ["diverged"] * 2), arm("new", ["diverged"] * 2))
    assert "“control” (2 of 2 seeds) and “new” (2 of 2 seeds)" in told(study)[-1].text
    assert not caveat(study)


def test_a_percentage_can_be_better_when_lower():
    (group,) = summary(arm("control", [80.0, 70.0, 60.0]), arm("new", [85.0, 75.1, 64.9])).groups
    missed = Metric("top1", "missed", higher_is_better=False, percent=True)
    assert judge(group, group.others[0], missed) is Outcome.WORSE
