"""What the seeds allow one to say, in plain sentences."""

import math
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from functools import partial

from trimnorm.common.words import count, listed
from trimnorm.study.reporting.comparison import MAX_SEEDS, POWER, Difference
from trimnorm.study.reporting.results import Arm, Group, Summary
from trimnorm.study.store.records import ENDED
from trimnorm.tasks.metrics import Metric

_SENTENCES = 4  # with more arms than this, those with the same outcome share a sentence
_list = partial(listed, most=6, more="{:,} more arms")  # the arms named in one sentence


class Outcome(Enum):
    """How an arm stands against the baseline, in the order in which the verdict tells it."""

    BETTER = "better"
    WORSE = "worse"
    UNSTABLE = "diverged"
    UNDECIDED = "can't separate"
    IDENTICAL = "identical"
    TOO_FEW = "too few seeds"

    @property
    def tone(self) -> str:
        return {"BETTER": "good", "WORSE": "bad", "UNSTABLE": "warn"}.get(self.name, "plain")


@dataclass(frozen=True)
class Finding:
    """A sentence of the verdict, with the outcome that colours it and the tag in front of it."""

    text: str
    outcome: Outcome | None = None
    tag: str = ""


def judge(group: Group, arm: Arm, metric: Metric) -> Outcome:
    """Decide how an arm stands against the baseline in one metric."""
    difference = group.difference(arm, metric)
    # Judging an arm by the seeds that it survived would flatter it.
    if arm.lost_seeds(metric) - group.baseline.lost_seeds(metric):
        return Outcome.UNSTABLE
    if difference is None or difference.pairs < 2:
        return Outcome.TOO_FEW
    if difference.sign:
        return Outcome.BETTER if difference.sign == metric.direction else Outcome.WORSE
    if difference.interval is None and difference.mean == 0:
        return Outcome.IDENTICAL
    return Outcome.UNDECIDED


def tag(outcome: Outcome, arms: list[Arm]) -> str:
    """Name an outcome. An arm that trained well has not diverged, whatever its metric is."""
    sound = outcome is Outcome.UNSTABLE and not any(arm.with_status("diverged") for arm in arms)
    return "not finite" if sound else outcome.value


def seeds_wanted(group: Group, arm: Arm, metric: Metric) -> str:
    """Say how many seeds would settle a difference, as "about 12"; empty if seeds cannot."""
    difference = group.difference(arm, metric)
    if not (difference and difference.holds_zero) or judge(group, arm, metric) is Outcome.UNSTABLE:
        return ""
    if (seeds := group.seeds_to_settle(arm, metric)) is None:
        return f"over {MAX_SEEDS:,}"
    return f"about {seeds if seeds < 100 else math.ceil(seeds / 10) * 10:,}"


def write_difference(difference: Difference, metric: Metric) -> str:
    """Format a difference's mean, with the decimals of its interval."""
    widest = max(difference.interval or [0.0], key=abs)
    return metric.write(0.0 if difference.tied else difference.mean, "+", beside=widest)


def obstacle(summary: Summary) -> str:
    """Say why this study can give no verdict, however it turns out; empty if it can."""
    if not summary.groups[0].others:
        return "There is only one arm, so there is nothing to compare."
    if len(summary.seeds) == 1:
        return (
            "One seed can't tell a real difference from chance, so this report claims nothing. "
            "Add seeds, such as seeds = [0, 1, 2]; only the new trials will run. "
            "The report can then say how many would settle each difference."
        )
    return ""


def findings(summary: Summary, group: Group) -> list[Finding]:
    """Give the verdict on one group, better arms first."""
    if not any(arm.with_status(*ENDED) for arm in group.arms):
        return [Finding("No trial has ended yet.")]
    metric, found, unmentioned = summary.deciding, [], group.arms
    if not obstacle(summary):
        outcomes = {arm: judge(group, arm, metric) for arm in group.arms}
        for outcome in Outcome:
            alike = [arm for arm in group.others if outcomes[arm] is outcome]
            together = len(group.others) > _SENTENCES or outcome is Outcome.TOO_FEW
            for subjects in [alike] if together and alike else [[arm] for arm in alike]:
                text = _sentence(group, subjects, outcome, metric)
                found.append(Finding(text, outcome, tag(outcome, subjects)))
        unmentioned = [arm for arm in group.arms if outcomes[arm] is not Outcome.UNSTABLE]
    if lost := [arm for arm in unmentioned if arm.lost_seeds(metric)]:
        found.append(
            Finding(_diverged(lost, metric), Outcome.UNSTABLE, tag(Outcome.UNSTABLE, lost))
        )
    return found


def progress(summary: Summary) -> str:
    """Say how far the study has got; empty if every trial finished."""
    statuses = Counter[str](trial.status for trial in summary.study.trials)
    total = len(summary.study.trials)
    if statuses["finished"] == total:
        return ""
    words = {
        "diverged": "diverged",
        "failed": "failed",
        "running": "running or interrupted",
        "pending": "not started",
    }
    rest = ", ".join(f"{statuses[key]:,} {word}" for key, word in words.items() if statuses[key])
    text = f"{statuses['finished']:,} of {count(total, 'trial')} finished; {rest}."
    if statuses["running"] or statuses["pending"]:
        return f"This study is unfinished, so its verdict may change. {text}"
    return text


def caveat(summary: Summary) -> str:
    """Say how to read the verdict; empty where nothing was compared."""
    pairs = [(group, arm) for group in summary.groups for arm in group.others]
    outcomes = {judge(group, arm, summary.deciding) for group, arm in pairs}
    if outcomes <= {Outcome.TOO_FEW, Outcome.UNSTABLE}:
        return ""
    text = "The size of any gain depends on the network, the data and the length of training."
    if Outcome.UNDECIDED in outcomes:
        text += " “Can't separate” does not mean equal: more seeds narrow the intervals."
    if any(seeds_wanted(group, arm, summary.deciding) for group, arm in pairs):
        text += (
            f" A count of seeds is rough: it gives an {POWER:.0%} chance of a verdict, "
            "if the true difference and spread are those seen so far."
        )
    return f"{text} ± is the standard deviation over seeds."


def _sentence(group: Group, arms: list[Arm], outcome: Outcome, metric: Metric) -> str:
    names, baseline = _list([_name(arm) for arm in arms]), _name(group.baseline)
    single = len(arms) == 1
    if outcome is Outcome.UNSTABLE:
        return _diverged(arms, metric)
    if outcome is Outcome.TOO_FEW:
        if group.baseline.lost_seeds(metric) and all(
            len(a.values(metric)) == len(a.trials) for a in arms
        ):
            verb = "finished" if group.baseline.with_status("diverged") else "had a value"
            return f"{names} {verb} with every seed, which {baseline} did not."
        undefined = len(group.baseline.values(metric)) < len(group.baseline.finished)
        needed = "with a value in both" if undefined else "that both have finished"
        return f"Comparing {names} with {baseline} needs two seeds {needed}."
    if outcome is Outcome.IDENTICAL:
        return f"{names} had the same {metric.name} as {baseline} with every seed."
    if outcome is Outcome.UNDECIDED and not single:
        wanted = {arm: seeds_wanted(group, arm, metric) for arm in arms}
        nearest = sorted(arms, key=lambda arm: group.seeds_to_settle(arm, metric) or math.inf)
        text = f"The seeds can't separate {names} from {baseline}."
        if flat := [_name(arm) for arm in arms if not wanted[arm]]:
            text += f" There is no spread to judge {_list(flat)} by."
        if counts := [f"{wanted[arm]} for {_name(arm)}" for arm in nearest if wanted[arm]]:
            most = listed(counts, most=5, more="no fewer for {:,} more arms")
            text += f" Seeds in all to settle differences of their size: {most}."
        return text

    gaps = {arm: found for arm in arms if (found := group.difference(arm, metric))}
    widest, difference = max(gaps.items(), key=lambda pair: abs(pair[1].mean))
    evidence = f"{metric.name} {write_difference(difference, metric)}{' points' * metric.percent}"
    seeds = count(difference.pairs, "seed")
    if difference.interval is None:
        evidence += f" in each of {seeds}, which leaves no spread to judge by"
    else:
        evidence += f" (95% interval {metric.write_interval(difference.interval)}, {seeds})"
    if outcome is not Outcome.UNDECIDED:
        claim = f"{names} {'is' if single else 'are'} {outcome.value} than {baseline}"
        claim += "" if single else f". The gap is widest for {_name(widest)}"
        return f"{claim}: {evidence}."

    if difference.interval is None:
        outlook = "Another seed may show some."
    elif difference.tied:
        outlook = "They tie on average, so there is no difference for more seeds to settle."
    else:
        needed = seeds_wanted(group, widest, metric)
        outlook = f"Settling a difference of that size would take {needed} seeds in all."
    return f"The seeds can't separate {names} from {baseline}: {evidence}. {outlook}"


def _diverged(arms: list[Arm], metric: Metric) -> str:
    """Name the arms that diverged, and those whose metric is not finite although they trained."""
    diverged: list[str] = []
    undefined: list[str] = []
    for arm in arms:
        stopped = len(arm.with_status("diverged"))
        for told, seeds in (diverged, stopped), (undefined, len(arm.lost_seeds(metric)) - stopped):
            told += [f"{_name(arm)} ({seeds} of {count(len(arm.trials), 'seed')})"] * bool(seeds)
    sentences = [f"Training diverged for {_list(diverged)}."] if diverged else []
    if undefined:
        sentences.append(f"The final {metric.name} was not finite for {_list(undefined)}.")
    return " ".join(sentences)


def _name(arm: Arm) -> str:
    return f"“{arm.label}”"
