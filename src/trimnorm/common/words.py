"""Counts and lists in running text."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def listed(names: Sequence[str], most: int, more: str = "{} more") -> str:
    """As "a, b and c". Of over `most` names, the last place goes to the count of the rest."""
    if len(names) > most:
        names = [*names[: most - 1], more.format(len(names) - most + 1)]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
