"""What a model's own `SampleGuard` stands ready to catch."""

from torch import nn

from trimnorm.inspection.record import GuardFigures
from trimnorm.layers import SampleGuard


def guard_of(model: nn.Module, *, counted: bool) -> GuardFigures | None:
    """Of the first one. `counted` says that its counts began with this inspection."""
    for guard in model.modules():
        if isinstance(guard, SampleGuard):
            _, _, too_large, not_finite = guard.counts.tolist()
            return {
                "limit": guard.limit,
                "has_learnt": bool(guard.typical),
                "shrunk": too_large if counted else None,
                "repaired": not_finite if counted else None,
            }
    return None
