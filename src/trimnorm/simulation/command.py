"""What `trimnorm inspect --simulate` adds: top-1 in a format, and the ranking of the layers."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from trimnorm.common.tables import Cell, Table, numeric, printable, table_lines
from trimnorm.common.words import count
from trimnorm.datasets.examples import Named
from trimnorm.models.subject import Subject
from trimnorm.simulation.outputs import FEW_BATCHES
from trimnorm.simulation.ranking import sensitivity
from trimnorm.simulation.record import Record
from trimnorm.simulation.result import Sensitivity
from trimnorm.simulation.run import simulate
from trimnorm.simulation.top1 import agreement, predict, true_classes


def report_simulation(subject: Subject, format: str, destinations: Sequence[Path]) -> None:
    """Each page or JSON file of the inspection gets a twin that is named after the format."""
    first = list(itertools.islice(subject.examples.batches(subject.feed), FEW_BATCHES))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*skip=")  # the summary names what is not rounded
        found = sensitivity(subject.model, first, format, format, forward=subject.forward)
        record = found.to_dict()
        skips: dict[str, list[str]] = {f"{format}, all layers": []}
        if 0 < record["needed"] < len(record["layers"]):
            skips[f"{format}, the worst {record['needed']} wide"] = found.skip
        lines = _top1_lines(subject, first, format, skips)
    found = Sensitivity(cast(Record, {**record, "model": subject.title}))
    print("", *map(printable, lines), found, "", sep="\n", flush=True)
    for path in destinations:
        if path.suffix.lower() != ".csv":
            found.save(twin := path.with_stem(f"{path.stem}-{format}"))
            print(f"Wrote {twin}")


def _top1_lines(
    subject: Subject, first: list[Named], format: str, skips: dict[str, list[str]]
) -> list[str]:
    examples = subject.examples.held_out or subject.examples
    wide = predict(subject, examples, "Unrounded")
    if wide is None:
        return ["No top-1: the model does not pick one class for each input.", ""]
    runs = {"unrounded": wide.chosen}
    for name, skip in skips.items():
        with simulate(subject.model, first, format, format, skip=skip, forward=subject.forward):
            narrow = predict(subject, examples, name)
        assert narrow is not None
        runs[name] = narrow.chosen
    truth, note = true_classes(wide, examples.classes)
    against = {"Top-1": truth} if truth else {}
    against["Same class as unrounded"] = wide.chosen
    rows = [
        [Cell(name), *(Cell(f"{agreement(chosen, other):.1%}") for other in against.values())]
        for name, chosen in runs.items()
    ]
    table = Table("", [Cell("Model"), *map(numeric, against)], rows)
    inputs = count(len(wide.chosen), "validation input" if subject.examples.held_out else "input")
    calibrated = sum(len(batch.ids) for batch in first)
    source = "from training" if subject.examples.held_out else "of them"
    title = f"On {inputs}, with scales set by {calibrated:,} {source}:"
    return [title, *table_lines(table), *[note] * bool(note), ""]
