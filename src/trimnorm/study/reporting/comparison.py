"""Is an arm better than the control? Statistics on plain numbers, paired by seed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.special import stdtrit

CONFIDENCE = 0.95

Curve = Sequence[tuple[int, float]]  # (step, loss)


@dataclass(frozen=True)
class Difference:
    """Arm minus control, over the seeds that both have."""

    pairs: int
    mean: float
    interval: tuple[float, float] | None  # None where the seeds show no spread to judge by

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
    if spread <= 1e-6 * max(abs(control[seed]) for seed in seeds):
        return Difference(pairs, mean, None)
    tail = (1 - CONFIDENCE) / (2 * comparisons)
    margin = -float(stdtrit(pairs - 1, tail)) * spread / math.sqrt(pairs)
    return Difference(pairs, mean, (mean - margin, mean + margin))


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
