"""What `trimnorm inspect` prints and writes of an inspection."""

from collections.abc import Sequence
from pathlib import Path

from trimnorm.common.layer_patterns import Layers
from trimnorm.inspection.result import Inspection
from trimnorm.inspection.run import inspect
from trimnorm.models.subject import Subject


def report_inspection(
    subject: Subject,
    destinations: Sequence[Path],
    *,
    threshold: float,
    layers: Layers,
    train: bool,
    formats: Sequence[str],
) -> Inspection:
    """Inspect the command's model on its data, print the summary, and save each destination.

    The keyword arguments are those of `inspect`.
    """
    found = inspect(
        subject.model,
        subject.batches(subject.examples, "Inspecting"),
        threshold,
        layers=layers,
        forward=subject.forward,
        train=train,
        formats=formats,
    )
    found._record["model"] = subject.title
    print(found, end="\n\n", flush=True)
    for path in destinations:
        found.save(path)
    print(f"Wrote {', '.join(map(str, destinations))}")
    return found
