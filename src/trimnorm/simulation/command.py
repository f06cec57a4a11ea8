"""What `trimnorm inspect --simulate` adds: top-1 in a format, and the ranking of the layers."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trimnorm.common.tables import Cell, Table, numeric, printable, table_lines
from trimnorm.common.words import count, listed
from trimnorm.datasets.examples import Named
from trimnorm.inspection import Inspection
from trimnorm.models.subject import Subject
from trimnorm.simulation.intercept import intercepted
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.outputs import FEW_BATCHES
from trimnorm.simulation.ranking import rank
from trimnorm.simulation.record import Record
from trimnorm.simulation.result import Sensitivity
from trimnorm.simulation.rounder import Rounder, Scheme
from trimnorm.simulation.top1 import agreement, predict, true_classes


def report_simulation(
    subject: Subject, scheme: Scheme, inspection: Inspection, destinations: Sequence[Path]
) -> None:
    """Each page or JSON file of the inspection gets a twin that is named after the format."""
    first = list(itertools.islice(subject.examples.batches(subject.feed), FEW_BATCHES))
    record, calibration = rank(subject.model, first, scheme, subject.forward)
    lines = _top1_lines(subject, first, record, calibration.rounder)
    lines += _suspect_lines(first, inspection)
    found = Sensitivity({**record, "model": subject.title})
    print("", *map(printable, lines), "", found, "", sep="\n", flush=True)
    for path in destinations:
        if path.suffix.lower() != ".csv":
            found.save(twin := path.with_stem(f"{path.stem}-{record['weights']}"))
            print(f"Wrote {twin}")


def _top1_lines(
    subject: Subject, first: list[Named], record: Record, rounder: Rounder
) -> list[str]:
    inventory, format = Inventory(subject.model), record["weights"]
    every = {layer["name"] for layer in record["layers"]}
    variants = {"unrounded": set(), f"{format}, all layers": every}
    if 0 < record["needed"] < len(every):
        kept_wide = set(inventory.matching(record["skip"]))
        variants[f"{format}, the worst {record['needed']} wide"] = every - kept_wide

    def run(layers: set[str], batch: Named) -> Any:
        rounder.active = layers
        with intercepted(inventory, rounder):
            return subject.forward(subject.model, batch)

    examples = subject.examples.held_out or subject.examples
    runs = predict(subject, examples, [partial(run, layers) for layers in variants.values()])
    if runs is None:
        return ["No top-1: the model does not pick one class for each input."]
    wide = runs[0]
    truth, note = true_classes(wide, examples.classes)
    against = {"Top-1": truth} if truth else {}
    against["Same class as unrounded"] = wide.chosen
    rows = [
        [Cell(name), *(Cell(f"{agreement(each.chosen, other):.1%}") for other in against.values())]
        for name, each in zip(variants, runs, strict=True)
    ]
    table = Table("", [Cell("Model"), *map(numeric, against)], rows)
    inputs = count(len(wide.chosen), "validation input" if subject.examples.held_out else "input")
    calibrated = sum(len(batch.ids) for batch in first)
    source = "from training" if subject.examples.held_out else "of them"
    scales = f", with scales set by {calibrated:,} {source}" if record["scale"] else ""
    return [f"On {inputs}{scales}:", *table_lines(table), *[note] * bool(note)]


def _suspect_lines(first: list[Named], inspection: Inspection) -> list[str]:
    used = {name for batch in first for name in batch.ids}
    suspects = inspection.to_dict()["suspects"]
    names = [x["id"] for x in suspects if x["reason"] == "too large" and x["id"] in used]
    if not names:
        return []
    return [
        f"Inputs that are too large went into the scales and the ranking: {listed(names, 4)}.",
        "They can make the format look worse or better than it is; mend or remove them first.",
    ]
