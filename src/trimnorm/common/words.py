"""Counts and lists in running text."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """Write a count with its noun, as in "1 batch" and "1,000 batches"."""
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def listed(names: Sequence[str], most: int, more: str = "{} more") -> str:
    """Write names as "a, b and c". If they are over `most`, the last place counts the rest."""
    if len(names) > most:
        names = [*names[: most - 1], more.format(len(names) - most + 1)]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
