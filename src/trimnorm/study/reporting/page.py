"""Assemble report.html."""

from pathlib import Path

from trimnorm.common.words import count
from trimnorm.report.page import render_page
from trimnorm.study.reporting import verdict
from trimnorm.study.reporting.comparison import POWER
from trimnorm.study.reporting.contents import contents
from trimnorm.study.reporting.results import Summary


def render_report(summary: Summary) -> str:
    """Return the whole page, which loads nothing from outside itself."""
    study, shown = summary.study, contents(summary)
    first = shown.groups[0]
    factors = [count(len(first.arms), "arm"), count(len(summary.seeds), "seed")]
    if len(summary.groups) > 1:
        factors.insert(1, count(len(summary.groups), "setting"))
    return render_page(
        Path(__file__).with_name("templates") / "study.html",
        title=study.name,
        description=study.description,
        size=f"{' × '.join(factors)} = {count(len(study.trials), 'trial')}",
        progress=verdict.progress(summary),
        abridged=shown.abridged,
        verdicts=[(group.title, verdict.findings(summary, group)) for group in shown.groups],
        obstacle=verdict.obstacle(summary),
        caveat=verdict.caveat(summary),
        baseline=first.baseline.label,
        role=first.role,
        comparisons=len(first.others),
        deciding=summary.deciding.name,
        power=f"{POWER:.0%}",
        one_seed=len(summary.seeds) == 1,
        corrupted=any(trial.config.data.corrupt_fraction for trial in study.trials),
        memory=any(trial.peak_memory for trial in study.trials),
        paper=study.paper,
        charts=shown.charts,
        tables={kind: [table for _, table in named] for kind, named in shown.tables.items()},
    )
