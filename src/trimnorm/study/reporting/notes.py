"""What a sweep says at its end about results that may not mean what they seem to."""

from collections.abc import Iterator

from trimnorm.common.user_code import is_reference
from trimnorm.common.words import listed
from trimnorm.study.reporting.results import Summary, gather, lines_of


def notes(summary: Summary) -> list[str]:
    return [*_idle_diagnostics(summary), *_idle_norms(summary)]


def _idle_diagnostics(summary: Summary) -> list[str]:
    """No error, since the same diagnostic may well suit the other arms."""
    idle = {
        (name, trial.arm): None
        for trial in summary.study.trials
        for line in lines_of(trial, "diagnostics")[:1]
        for name in trial.config.train.diagnostics
        if not line.get(name)
    }
    return [
        f'The diagnostic "{name}" measured nothing in arms.{arm}, whose model has no '
        f"{'norm with a γ' if name == 'gamma' else 'convolution or linear layer that trains'}."
        for name, arm in idle
    ]


def _idle_norms(summary: Summary) -> Iterator[str]:
    """A user's function that keeps every stock layer, or ignores an argument."""
    trials = (trial for trial in summary.study.trials if trial.status == "finished")
    for alike in gather(gather(trials, lambda t: t.label), lambda arm: [t.metrics for t in arm]):
        if len(alike) > 1 and any(is_reference(arm[0].config.norm.norm) for arm in alike):
            names = listed([f"“{arm[0].label}”" for arm in alike], 4)
            yield (
                f"{names} gave the same losses and metrics, to the last digit. If they should "
                "differ, check that your function returns the new layer and uses its args."
            )
