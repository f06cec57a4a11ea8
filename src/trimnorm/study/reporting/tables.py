"""The tables of results."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from trimnorm.common.tables import MISSING, Cell, Table, numeric
from trimnorm.common.words import count
from trimnorm.study.reporting.results import Arm, Group, Summary, is_number, lines_of
from trimnorm.study.reporting.verdict import Outcome, judge, seeds_wanted, tag, write_difference
from trimnorm.study.schema import write_settings
from trimnorm.study.store.records import TrialRecord
from trimnorm.tasks.metrics import TRAIN_LOSS, VAL_LOSS, Metric

_STATUS_TONES = {"finished": "good", "diverged": "warn", "failed": "bad"}


def side_by_side(summary: Summary, groups: Sequence[Group]) -> Table:
    """The deciding metric of every arm, with a column for each group."""
    metric = summary.deciding
    columns = [[_coloured_mean(group, arm, metric) for arm in group.arms] for group in groups]
    names = [Cell(arm.label) for arm in groups[0].arms]
    headings = [Cell("Arm"), *(numeric(group.title) for group in groups)]
    rows = [list(row) for row in zip(names, *columns, strict=True)]
    return Table(f"{metric.title}, side by side", headings, rows)


def final_figures(group: Group, metrics: Sequence[Metric]) -> Table:
    headings = [Cell("Arm"), numeric("Seeds"), *(numeric(metric.title) for metric in metrics)]
    rows = [
        [Cell(arm.label), _seeds(arm), *(_mean(arm, metric) for metric in metrics)]
        for arm in group.arms
    ]
    return Table(group.title, headings, rows)


def differences(summary: Summary, group: Group) -> Table:
    metrics = _deciding_first(summary)
    headings = [Cell("Arm"), Cell("Verdict"), *(numeric(metric.title) for metric in metrics)]
    headings.append(numeric(f"Steps to the {group.role}'s final loss"))
    blanks = [Cell("")] * len(metrics)
    baseline = [Cell(group.baseline.label), Cell(f"the {group.role}", "muted"), *blanks]
    rows = [[*baseline, _steps(group, group.baseline)]]
    for arm in group.others:
        outcome = judge(group, arm, summary.deciding)
        figures = [difference_cell(group, arm, metric) for metric in metrics]
        verdict = Cell(tag(outcome, [arm]), tag=outcome.tone)
        rows.append([Cell(arm.label), verdict, *figures, _steps(group, arm)])
    return Table(group.title, headings, rows)


def seeds_to_settle(summary: Summary, group: Group) -> Table:
    """For each interval that holds zero."""
    metrics = _deciding_first(summary)
    wanted = {arm: [seeds_wanted(group, arm, metric) for metric in metrics] for arm in group.others}
    rows = [
        [Cell(arm.label), *(Cell(text or MISSING) for text in texts)]
        for arm, texts in wanted.items()
        if any(texts)
    ]
    return Table(
        group.title,
        [Cell("Arm"), *(numeric(metric.heading) for metric in metrics)],
        rows,
    )


def difference_cell(group: Group, arm: Arm, metric: Metric) -> Cell:
    difference = group.difference(arm, metric)
    if difference is None:
        return Cell(MISSING)
    interval = f"({metric.write_interval(difference.interval)})" if difference.interval else ""
    emphasis = _emphasis(judge(group, arm, metric))
    return Cell(write_difference(difference, metric), emphasis, interval)


def by_step(summary: Summary, group: Group) -> Table:
    """The metrics at each evaluation: early results beside final ones."""
    losses = TRAIN_LOSS, VAL_LOSS
    metrics = [m for m in summary.metrics if m not in losses or not summary.deciding.percent]
    trials = [trial for arm in group.arms for trial in arm.trials]
    steps = sorted({line["step"] for trial in trials for line in lines_of(trial, "eval")})
    rows = []
    for step in steps[:: -math.ceil(len(steps) / 12) or 1][::-1]:
        for arm in group.arms:
            figures = [Cell(metric.write_mean(arm.values_at(metric, step))) for metric in metrics]
            rows.append([Cell(f"{step:,}" * (arm is group.arms[0])), Cell(arm.label), *figures])
    headings = [Cell("Step"), Cell("Arm"), *(numeric(metric.title) for metric in metrics)]
    return Table(group.title, headings, rows)


def filtered_shares(group: Group) -> Table:
    """The share of each layer's input that was left out of its statistics."""
    arms = [(arm, shares) for arm in group.arms if (shares := _shares(arm))]
    layers = dict.fromkeys(layer for _, shares in arms for layer in shares)
    largest = max((max(*shares.values(), _gaussian(arm) or 0) for arm, shares in arms), default=0)

    def cell(share: float | None) -> Cell:
        if share is None:
            return Cell(MISSING)
        return Cell(_percentage(share, 3), bar=share / (largest or 1))

    rows = [[Cell(layer), *(cell(shares.get(layer)) for _, shares in arms)] for layer in layers]
    if rows:
        rows.append([Cell("A Gaussian, to compare"), *(cell(_gaussian(arm)) for arm, _ in arms)])
    return Table(group.title, [Cell("Layer"), *(numeric(arm.label) for arm, _ in arms)], rows)


def guard_catches(groups: Sequence[Group]) -> Table:
    """The share of the training samples that each arm's guard changed, and why."""
    reasons = {"flagged": "Caught", "too_large": "Too large", "not_finite": "Not finite"}
    rows = []
    for group in groups:
        for arm in group.arms:
            lines = (line for trial in arm.trials for line in lines_of(trial, "eval"))
            counts: Counter[str] = sum((Counter(line.get("guarded")) for line in lines), Counter())
            if counts["samples"]:
                planted = arm.first.config.data.corrupt_fraction
                shares = planted, *(counts[reason] / counts["samples"] for reason in reasons)
                rows.append(
                    [Cell(trial_name(arm.first)), *(Cell(_percentage(s, 2)) for s in shares)]
                )
    headings = [Cell("Arm"), *map(numeric, ("Corrupted", *reasons.values()))]
    return Table("Training samples that the guard caught", headings, rows)


def trial_list(summary: Summary, trials: Sequence[TrialRecord]) -> Table:
    metric = summary.deciding
    headings = [Cell("Trial"), numeric("Seed"), Cell("Status"), numeric("Steps")]
    headings += [numeric(metric.title), Cell("Folder, and cause of failure")]
    rows = []
    for trial in trials:
        value = trial.metrics.get(metric.key)
        steps = f"{trial.steps:,} of {trial.total_steps:,}" if trial.total_steps else MISSING
        rows.append(
            [
                Cell(trial_name(trial)),
                Cell(str(trial.seed)),
                Cell(trial.status, tag=_STATUS_TONES.get(trial.status, "plain")),
                Cell(steps),
                Cell(metric.write(value) if is_number(value) else MISSING),
                Cell(trial.folder, "long", trial.error or ""),
            ]
        )
    return Table("", headings, rows)


def trial_name(trial: TrialRecord) -> str:
    return ", ".join(filter(None, (trial.label, write_settings(trial.condition))))


def _deciding_first(summary: Summary) -> list[Metric]:
    return sorted(summary.metrics, key=lambda metric: metric != summary.deciding)


def _mean(arm: Arm, metric: Metric) -> Cell:
    values = arm.values(metric).values()
    left_out = len(arm.finished) - len(values) if values else 0
    return Cell(metric.write_mean(values), detail=f"({left_out} not finite)" * bool(left_out))


def _coloured_mean(group: Group, arm: Arm, metric: Metric) -> Cell:
    text = _mean(arm, metric).text
    outcome = judge(group, arm, metric)
    if mishap := arm.mishap(metric):
        return Cell(f"({mishap}) {text}", "warn")
    emphasis = _emphasis(outcome)
    return Cell(f"({outcome.value}) {text}" if emphasis else text, emphasis)


def _percentage(share: float, decimals: int) -> str:
    """A few in a million are not none."""
    least = 10**-decimals
    return f"<{least}%" if 0 < 100 * share < least / 2 else f"{share:.{decimals}%}"


def _emphasis(outcome: Outcome) -> str:
    return f"best {outcome.tone}" if outcome in (Outcome.BETTER, Outcome.WORSE) else ""


def _seeds(arm: Arm) -> Cell:
    finished, planned = len(arm.finished), len(arm.trials)
    return Cell(str(planned)) if finished == planned else Cell(f"{finished} of {planned}", "warn")


def _steps(group: Group, arm: Arm) -> Cell:
    steps = group.steps_to_baseline(arm)
    reached = [step for step in steps if step is not None]
    if not reached:
        return Cell("not reached" if steps else MISSING, "muted")
    mean = f"{statistics.fmean(reached):,.0f}"
    if len(reached) < len(steps):
        return Cell(mean, detail=f"in {len(reached)} of {count(len(steps), 'seed')}")
    return Cell(mean)


def _shares(arm: Arm) -> dict[str, float]:
    by_layer: dict[str, list[float]] = {}
    for trial in arm.finished or arm.trials:
        for last in lines_of(trial, "eval")[-1:]:
            for layer, share in (last.get("filtered") or {}).items():
                if is_number(share):
                    by_layer.setdefault(layer, []).append(share)
    return {layer: statistics.fmean(shares) for layer, shares in by_layer.items()}


def _gaussian(arm: Arm) -> float | None:
    threshold = arm.first.config.norm.threshold
    return math.erfc(threshold / math.sqrt(2)) if is_number(threshold) else None
