"""What `trimnorm inspect` prints and writes of an inspection."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from trimnorm.inspection.record import Record
from trimnorm.inspection.result import Inspection
from trimnorm.inspection.run import inspect
from trimnorm.models.subject import Subject


def report_inspection(subject: Subject, destinations: Sequence[Path], **options: Any) -> Inspection:
    """`options` go to `inspect`."""
    batches = subject.batches(subject.examples, "Inspecting")
    found = inspect(subject.model, batches, forward=subject.forward, **options)
    found = Inspection(cast(Record, {**found.to_dict(), "model": subject.title}))
    print(found, end="\n\n", flush=True)
    for path in destinations:
        found.save(path)
        print(f"Wrote {path}")
    return found
