"""One thing that the user should know."""

from collections.abc import Iterable

from trimnorm.inspection.record import Finding, Level


def finding(
    kind: str,
    level: Level,
    title: str,
    text: str,
    action: str = "",
    layers: Iterable[str] = (),
    code: str | None = None,
) -> Finding:
    names = list(layers)
    return Finding(
        kind=kind, level=level, title=title, text=text, action=action, layers=names, code=code
    )
