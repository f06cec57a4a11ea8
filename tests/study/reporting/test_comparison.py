import numpy as np
import pytest
from scipy import stats

from trimnorm.study.reporting.comparison import (
    MAX_SEEDS,
    paired_difference,
    seeds_to_settle,
    steps_to_reach,
)


@pytest.mark.parametrize("seeds", [2, 3, 5, 30])
@pytest.mark.parametrize("comparisons", [1, 2, 19])
def test_interval_and_decision_match_scipys_paired_test(seeds, comparisons):
    random = np.random.default_rng(seeds * comparisons)
    for shift in (-30, -1, 0, 1, 30):
        control = random.normal(80, 5, seeds)
        arm = control + random.normal(shift, 0.5, seeds)
        ours = paired_difference(dict(enumerate(arm)), dict(enumerate(control)), comparisons)
        theirs = stats.ttest_rel(arm, control)
        assert ours.mean == pytest.approx(arm.mean() - control.mean())
        assert ours.interval == pytest.approx(theirs.confidence_interval(1 - 0.05 / comparisons))
        assert ours.sign == np.sign(theirs.statistic) * (theirs.pvalue < 0.05 / comparisons)


def test_among_equal_arms_a_false_claim_appears_in_at_most_about_5_percent_of_studies():
    studies = np.random.default_rng(0).normal(80, 1, (1000, 10, 3)).tolist()
    wrong = sum(
        any(
            paired_difference(dict(enumerate(arm)), dict(enumerate(control)), 9).sign
            for arm in arms
        )
        for control, *arms in studies
    )
    assert 20 <= wrong <= 65


def test_values_pair_by_seed_and_not_by_position():
    difference = paired_difference({7: 12.0, 3: 51.0, 9: 0.0}, {3: 50.0, 5: 99.0, 7: 10.0})
    assert (difference.pairs, difference.mean) == (2, 1.5)


def test_no_shared_seed_gives_no_difference():
    assert paired_difference({0: 1.0}, {1: 2.0}) is None


def test_one_seed_gives_no_interval():
    difference = paired_difference({0: 90.0}, {0: 10.0})
    assert (difference.mean, difference.interval, difference.sign) == (80, None, 0)


def test_one_more_right_image_in_both_seeds_is_not_certainty():
    difference = paired_difference({0: 84.1, 1: 63.3}, {0: 84.0, 1: 63.2})
    assert (difference.interval, difference.sign) == (None, 0)


def measured(effect, seeds):
    """A difference whose mean is `effect` times its spread."""
    gains = stats.zscore(np.arange(seeds), ddof=1) + effect
    return dict(enumerate(gains)), dict.fromkeys(range(seeds), 0.0)


@pytest.mark.parametrize(("effect", "seeds"), [(0.2, 199), (0.5, 34), (0.8, 15)])
def test_seeds_to_settle_are_those_of_the_usual_tables_of_power(effect, seeds):
    assert seeds_to_settle(paired_difference(*measured(effect, 3))) == seeds


@pytest.mark.parametrize(
    ("effect", "pairs", "comparisons"), [(-0.6, 5, 2), (1.5, 3, 9), (8, 2, 1), (400, 2, 59)]
)
def test_that_many_seeds_settle_four_studies_in_five_and_one_fewer_does_not(
    effect, pairs, comparisons
):
    difference = paired_difference(*measured(effect, pairs), comparisons)
    seeds = seeds_to_settle(difference, comparisons)

    def settled(count):
        gains = np.random.default_rng(0).normal(effect, 1, (40_000, count))
        return np.mean(stats.ttest_1samp(gains, 0, axis=1).pvalue < 0.05 / comparisons)

    assert settled(seeds - 1) < 0.805
    assert settled(seeds) > 0.795


def test_no_count_of_seeds_is_given_where_none_would_be_true():
    for effect, seeds in (0, 4), (0.01, 4), (50, 4), (0.01, MAX_SEEDS + 1):
        assert seeds_to_settle(paired_difference(*measured(effect, seeds))) is None
    assert seeds_to_settle(paired_difference({0: 2.0}, {0: 1.0})) is None
    assert seeds_to_settle(paired_difference({0: 2.0, 1: 3.0}, {0: 1.0, 1: 2.0})) is None


def falling(rate):
    return [(step, 100 - rate * step) for step in range(1, 101)]


def test_an_arm_twice_as_fast_needs_about_half_the_steps():
    # The control's last ten steps average 4.5; the arm's steps 44 to 53 average 3.
    assert steps_to_reach(falling(2), falling(1)) == 53
    assert steps_to_reach(falling(1), falling(1)) == 100


def test_one_lucky_batch_does_not_count_as_reaching_the_loss():
    arm = falling(0.5)
    arm[0], arm[40] = (1, 0.0), (41, 0.0)
    assert steps_to_reach(arm, falling(1)) is None


def test_an_empty_curve_reaches_nothing():
    assert steps_to_reach([], falling(1)) is None
    assert steps_to_reach(falling(1), []) is None
