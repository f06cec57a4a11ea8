"""What a sweep says at its end about settings that have had no effect."""

from trimnorm.common.user_code import is_reference
from trimnorm.common.words import listed
from trimnorm.study.reporting.results import Summary, gather, lines_of


def notes(summary: Summary) -> list[str]:
    """Return a sentence for each diagnostic and each norm that has done nothing."""
    trials = summary.study.trials
    # No error, since the same diagnostic may well suit the other arms.
    unmeasured = dict.fromkeys(
        (name, trial.arm)
        for trial in trials
        for line in lines_of(trial, "diagnostics")[:1]
        for name in trial.config.train.diagnostics
        if not line.get(name)
    )
    sentences = [
        f'The diagnostic "{name}" measured nothing in arms.{arm}, whose model has no '
        f"{'norm with a γ' if name == 'gamma' else 'convolution or linear layer that trains'}."
        for name, arm in unmeasured
    ]
    # A user's function that keeps every stock layer, or ignores an argument.
    arms = gather((each for each in trials if each.status == "finished"), lambda each: each.label)
    for alike in gather(arms, lambda arm: [trial.metrics for trial in arm]):
        if len(alike) > 1 and any(is_reference(arm[0].config.norm.norm) for arm in alike):
            names = listed([f"“{arm[0].label}”" for arm in alike], 4)
            sentences.append(
                f"{names} gave the same losses and metrics, to the last digit. If they should "
                "differ, check that your function returns the new layer and uses its args."
            )
    return sentences
