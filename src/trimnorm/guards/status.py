"""What each `SampleGuard` of a model has caught."""

from dataclasses import dataclass

from torch import nn

from trimnorm.guards.samples import SampleGuard

_MANY_TOO_LARGE = 0.03  # of the samples


@dataclass(frozen=True)
class GuardStatus:
    """One `SampleGuard`'s counts, in training and evaluation, since it was built or last reset.

    Attributes:
        name: its path in the model.
        samples: all that it has seen.
        flagged: those that it changed, for either of the next two reasons.
        too_large: those that were out of scale.
        not_finite: those that held a NaN or an inf.
        note: advice, if any is due.
    """

    name: str
    samples: int
    flagged: int
    too_large: int
    not_finite: int
    note: str = ""

    def __str__(self) -> str:
        caught = f"caught {self.flagged:,} of {self.samples:,} samples"
        if self.flagged:
            caught += f" ({self.flagged / self.samples:.2%}): {self.too_large:,} too large"
            caught += f", {self.not_finite:,} not finite"
        return f"SampleGuard{f' {self.name!r}' * bool(self.name)} {caught}. {self.note}".rstrip()


def guard_statuses(model: nn.Module, reset: bool = False) -> tuple[GuardStatus, ...]:
    """Return a record for each guard in the model; with `reset`, start their counts again."""
    records = []
    for name, guard in model.named_modules():
        if not isinstance(guard, SampleGuard):
            continue
        samples, flagged, too_large, not_finite = guard.counts.tolist()
        note = ""
        if not guard.has_learnt:
            note = (
                "It has seen too few varied samples in train mode, so it only repairs NaN and inf."
            )
        elif too_large > _MANY_TOO_LARGE * samples:
            note = (
                "That is many, and they may be sound: size alone cannot tell a broken sample from "
                "a rightly loud one. Look at those in guard.flagged; if they are sound, raise the "
                "limit."
            )
        if reset:
            guard.counts.zero_()
        records.append(GuardStatus(name, samples, flagged, too_large, not_finite, note))
    return tuple(records)
