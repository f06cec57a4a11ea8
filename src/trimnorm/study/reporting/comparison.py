"""Is an arm better than the control? Statistics on plain numbers, paired by seed."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import nctdtr, stdtrit

CONFIDENCE = 0.95
POWER = 0.8  # the chance of a verdict that `seeds_to_settle` aims for
MAX_SEEDS = 1000  # past which it stops counting

Curve = Sequence[tuple[int, float]]  # (step, loss)


@dataclass(frozen=True)
class Difference:
    """Arm minus control, over the seeds that both have."""

    pairs: int
    mean: float
    interval: tuple[float, float] | None  # None where the seeds show no spread to judge by
    spread: float  # the standard deviation of the seeds' differences

    @property
    def holds_zero(self) -> bool:
        """Whether there is an interval, and it includes zero."""
        return self.interval is not None and not self.sign

    @property
    def tied(self) -> bool:
        """Whether the seeds' gains and losses cancel, but for rounding."""
        return abs(self.mean) <= 1e-4 * self.spread

    @property
    def sign(self) -> int:
        """+1 or −1 if the whole interval lies on that side of zero, else 0."""
        if self.interval is None:
            return 0
        low, high = self.interval
        return (low > 0) - (high < 0)


def paired_difference(
    arm: Mapping[int, float], control: Mapping[int, float], comparisons: int = 1
) -> Difference | None:
    """Student's paired interval, widened (Bonferroni) so that `comparisons` of them hold at once.

    Both arguments map seeds to values. Returns None if they share no seed.
    """
    seeds = [seed for seed in arm if seed in control]
    if not seeds:
        return None
    differences = [arm[seed] - control[seed] for seed in seeds]
    pairs, mean = len(seeds), statistics.fmean(differences)
    spread = statistics.stdev(differences) if pairs > 1 else 0.0
    # Accuracy moves in whole images, so two seeds can gain exactly the same by chance. An
    # interval of no width would turn that into certainty.
    if spread <= 1e-6 * max(abs(values[seed]) for values in (arm, control) for seed in seeds):
        return Difference(pairs, mean, None, spread)
    margin = _critical_t(pairs, comparisons) * spread / math.sqrt(pairs)
    return Difference(pairs, mean, (mean - margin, mean + margin), spread)


def seeds_to_settle(difference: Difference, comparisons: int = 1) -> int | None:
    """With how many seeds in all would the interval leave zero, with a chance of `POWER`?

    Takes the measured mean and spread for the true ones. None unless the interval holds zero, and
    None if `MAX_SEEDS` would not do.
    """
    if not difference.holds_zero:
        return None
    effect = abs(difference.mean) / difference.spread

    def suffice(seeds: int) -> bool:
        missed = nctdtr(seeds - 1, effect * math.sqrt(seeds), _critical_t(seeds, comparisons))
        return not missed > 1 - POWER  # SciPy gives NaN for some chances that are all but zero

    counts = range(difference.pairs + 1, MAX_SEEDS + 1)
    place = bisect_left(counts, True, key=suffice)
    return counts[place] if place < len(counts) else None


def _critical_t(seeds: int, comparisons: int) -> float:
    return -float(stdtrit(seeds - 1, (1 - CONFIDENCE) / (2 * comparisons)))


def steps_to_reach(arm: Curve, control: Curve) -> int | None:
    """The first step at which the arm's loss is as low as the control's last; None if never.

    Losses are averaged over the latest tenth of their run, so a lucky batch does not count.
    """
    if not control:
        return None
    _, target = _trailing_means(control)[-1]
    return next((step for step, loss in _trailing_means(arm) if loss <= target), None)


def _trailing_means(curve: Curve) -> Curve:
    window = max(1, len(curve) // 10)
    losses = [loss for _, loss in curve]
    return [
        (curve[end - 1][0], statistics.fmean(losses[end - window : end]))
        for end in range(window, len(curve) + 1)
    ]
