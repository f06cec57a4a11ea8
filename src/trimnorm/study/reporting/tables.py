"""The tables of results."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence

from trimnorm.common.tables import MISSING, Cell, Table, numeric
from trimnorm.common.words import count
from trimnorm.study.reporting.comparison import steps_to_reach
from trimnorm.study.reporting.results import Arm, Group, Summary, is_number, lines_of
from trimnorm.study.reporting.verdict import Outcome, judge, seeds_wanted, tag, write_difference
from trimnorm.study.schema import write_settings
from trimnorm.study.store.records import TrialRecord
from trimnorm.tasks.metrics import TRAIN_LOSS, VAL_LOSS, Metric

_STATUS_TONES = {"finished": "good", "diverged": "warn", "failed": "bad"}


def side_by_side(summary: Summary, groups: Sequence[Group]) -> Table:
    """Tabulate the deciding metric of every arm, with a column for each group."""
    metric = summary.deciding
    rows = [[Cell(arm.label)] for arm in groups[0].arms]
    for group in groups:
        for row, arm in zip(rows, group.arms, strict=True):
            mean = metric.write_mean(arm.values(metric).values())
            outcome = judge(group, arm, metric)
            if lost := arm.describe_lost(metric):
                row.append(Cell(f"({lost}) {mean}", "warn"))
            elif emphasis := _emphasis(outcome):
                row.append(Cell(f"({outcome.value}) {mean}", emphasis))
            else:
                row.append(Cell(mean))
    headings = [Cell("Arm"), *(numeric(group.title) for group in groups)]
    return Table(f"{metric.title}, side by side", headings, rows)


def final_figures(group: Group, metrics: Sequence[Metric], *, memory: bool = False) -> Table:
    """Tabulate each arm's mean and deviation; with `memory`, its peak too, where one is known."""
    memory = memory and any(arm.peak_memory for arm in group.arms)
    headings = [Cell("Arm"), numeric("Seeds"), *(numeric(metric.title) for metric in metrics)]
    rows = []
    for arm in group.arms:
        finished, planned = len(arm.finished), len(arm.trials)
        seeds = (
            Cell(str(planned)) if finished == planned else Cell(f"{finished} of {planned}", "warn")
        )
        row = [Cell(arm.label), seeds]
        for metric in metrics:
            values = arm.values(metric).values()
            detail = f"({finished - len(values)} not finite)" if 0 < len(values) < finished else ""
            row.append(Cell(metric.write_mean(values), detail=detail))
        if memory:
            peak, usual = arm.peak_memory, group.baseline.peak_memory
            ratio = f"{peak / usual:.2f}" if peak and usual else "1.00"
            row.append(Cell(_bytes(peak), detail="" if ratio == "1.00" else f"({ratio}×)"))
        rows.append(row)
    return Table(group.title, [*headings, numeric("Peak memory")] if memory else headings, rows)


def differences(summary: Summary, group: Group) -> Table:
    """Tabulate each arm's verdict, and its difference from the baseline in every metric."""
    metrics = _deciding_first(summary)
    headings = [Cell("Arm"), Cell("Verdict"), *(numeric(metric.title) for metric in metrics)]
    headings.append(numeric(f"Steps to the {group.role}'s final loss"))
    empty = [Cell("")] * len(metrics)
    baseline = [Cell(group.baseline.label), Cell(f"the {group.role}", "muted"), *empty]
    rows = [[*baseline, _steps_to_baseline(group, group.baseline)]]
    for arm in group.others:
        outcome = judge(group, arm, summary.deciding)
        figures = [difference_cell(group, arm, metric) for metric in metrics]
        verdict = Cell(tag(outcome, [arm]), tag=outcome.tone)
        rows.append([Cell(arm.label), verdict, *figures, _steps_to_baseline(group, arm)])
    return Table(group.title, headings, rows)


def seeds_to_settle(summary: Summary, group: Group) -> Table:
    """Tabulate the seeds that would settle each interval that holds zero."""
    metrics = _deciding_first(summary)
    wanted = {arm: [seeds_wanted(group, arm, metric) for metric in metrics] for arm in group.others}
    rows = [
        [Cell(arm.label), *(Cell(text or MISSING) for text in texts)]
        for arm, texts in wanted.items()
        if any(texts)
    ]
    return Table(group.title, [Cell("Arm"), *(numeric(each.heading) for each in metrics)], rows)


def difference_cell(group: Group, arm: Arm, metric: Metric) -> Cell:
    """Return the arm minus the baseline with its interval, in bold where that is settled."""
    difference = group.difference(arm, metric)
    if difference is None:
        return Cell(MISSING)
    interval = f"({metric.write_interval(difference.interval)})" if difference.interval else ""
    emphasis = _emphasis(judge(group, arm, metric))
    return Cell(write_difference(difference, metric), emphasis, interval)


def by_step(summary: Summary, group: Group) -> Table:
    """Tabulate the metrics at up to 12 evaluations, the last among them."""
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
    """Tabulate the share of each layer's input that was left out of its statistics."""
    arms = []
    for arm in group.arms:
        by_layer: dict[str, list[float]] = {}
        for trial in arm.finished or arm.trials:
            for last in lines_of(trial, "eval")[-1:]:
                for layer, share in (last.get("filtered") or {}).items():
                    if is_number(share):
                        by_layer.setdefault(layer, []).append(share)
        if by_layer:
            arms.append((arm, {name: statistics.fmean(seen) for name, seen in by_layer.items()}))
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
    """Tabulate the share of the training samples that each arm's guard changed, and why."""
    reasons = {"flagged": "Caught", "too_large": "Too large", "not_finite": "Not finite"}
    rows = []
    for arm in (arm for group in groups for arm in group.arms):
        if (counts := _totals(arm, "guarded"))["samples"]:
            planted = arm.first.config.data.corrupt_fraction
            shares = planted, *(counts[reason] / counts["samples"] for reason in reasons)
            rows.append([Cell(trial_name(arm.first)), *(Cell(_percentage(s, 2)) for s in shares)])
    headings = [Cell("Arm"), *map(numeric, ("Corrupted", *reasons.values()))]
    return Table("Training samples that the guard caught", headings, rows)


def step_guard_actions(groups: Sequence[Group]) -> Table:
    """Tabulate the steps that each arm's step guard clipped or skipped, and the rows it dropped."""
    columns = {"steps": "Steps", "clipped": "Clipped", "skipped": "Skipped"}
    columns["dropped_targets"] = "Rows left out"
    rows = [
        [Cell(trial_name(arm.first)), *(Cell(f"{counts[key]:,}") for key in columns)]
        for group in groups
        for arm in group.arms
        if (counts := _totals(arm, "step_guard"))["steps"]
    ]
    return Table("What the step guard did", [Cell("Arm"), *map(numeric, columns.values())], rows)


def trial_list(summary: Summary, trials: Sequence[TrialRecord]) -> Table:
    """Tabulate single trials, each with its result, its peak memory and its folder."""
    metric, memory = summary.deciding, any(trial.peak_memory for trial in trials)
    headings = [Cell("Trial"), numeric("Seed"), Cell("Status"), numeric("Steps")]
    headings += [numeric(metric.title), *([numeric("Peak memory")] if memory else [])]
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
                *([Cell(_bytes(trial.peak_memory))] if memory else []),
                Cell(trial.folder, "long", trial.error or ""),
            ]
        )
    return Table("", [*headings, Cell("Folder, and cause of failure")], rows)


def trial_name(trial: TrialRecord) -> str:
    """Return a trial's label, with its values of the study's lists."""
    return ", ".join(filter(None, (trial.label, write_settings(trial.condition))))


def _deciding_first(summary: Summary) -> list[Metric]:
    return sorted(summary.metrics, key=lambda metric: metric != summary.deciding)


def _totals(arm: Arm, key: str) -> Counter[str]:
    """Counts that every evaluation records under `key`, added up over the arm's trials."""
    lines = (line for trial in arm.trials for line in lines_of(trial, "eval"))
    return sum((Counter(line.get(key)) for line in lines), Counter())


def _bytes(size: int | None) -> str:
    if not size:
        return MISSING
    power = 3 if size >= 1000 * 2**20 else 2 if size >= 1000 * 2**10 else 1
    return f"{size / 1024**power:,.{2 if size < 10 * 1024**power else 1}f} {'KMG'[power - 1]}iB"


def _percentage(share: float, decimals: int) -> str:
    """A share that would round to zero shows as "<0.01%"."""
    least = 10**-decimals
    return f"<{least}%" if 0 < 100 * share < least / 2 else f"{share:.{decimals}%}"


def _emphasis(outcome: Outcome) -> str:
    return f"best {outcome.tone}" if outcome in (Outcome.BETTER, Outcome.WORSE) else ""


def _steps_to_baseline(group: Group, arm: Arm) -> Cell:
    """The mean steps to the baseline's final training loss, over the seeds that both finished."""

    def losses(trial: TrialRecord) -> list[tuple[int, float]]:
        return [(x["step"], x["loss"]) for x in lines_of(trial, "train") if is_number(x["loss"])]

    targets = {trial.seed: losses(trial) for trial in group.baseline.finished}
    steps = [
        steps_to_reach(losses(t), targets[t.seed]) for t in arm.finished if targets.get(t.seed)
    ]
    reached = [step for step in steps if step is not None]
    if not reached:
        return Cell("not reached" if steps else MISSING, "muted")
    mean = f"{statistics.fmean(reached):,.0f}"
    if len(reached) < len(steps):
        return Cell(mean, detail=f"in {len(reached)} of {count(len(steps), 'seed')}")
    return Cell(mean)


def _gaussian(arm: Arm) -> float | None:
    threshold = arm.first.config.norm.threshold
    return math.erfc(threshold / math.sqrt(2)) if is_number(threshold) else None
