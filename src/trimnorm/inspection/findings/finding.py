"""A constructor for `Finding`, which as a TypedDict cannot have defaults."""

from collections.abc import Iterable

from trimnorm.inspection.record import Finding, Level


def finding(
    kind: str,
    level: Level,
    title: str,
    text: str,
    *,
    action: str = "",
    layers: Iterable[str] = (),
    code: str | None = None,
) -> Finding:
    """Make a finding. Give an `action` only if the user should act: it puts it in the summary."""
    names = list(layers)
    return Finding(
        kind=kind, level=level, title=title, text=text, action=action, layers=names, code=code
    )
