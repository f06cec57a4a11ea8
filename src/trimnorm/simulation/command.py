"""What `trimnorm inspect --simulate` adds: top-1 in a format, and the ranking of the layers."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from trimnorm.common.batches import Batch, map_tensors
from trimnorm.common.tables import Cell, Table, numeric, printable, table_lines
from trimnorm.common.words import count, listed
from trimnorm.errors import UserError
from trimnorm.inspection import Inspection
from trimnorm.models.subject import Subject
from trimnorm.simulation.calibration import Calibration
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.outputs import FEW_BATCHES
from trimnorm.simulation.products import catch_products
from trimnorm.simulation.ranking import rank
from trimnorm.simulation.recipes import RECIPES, Recipe, choose_recipe
from trimnorm.simulation.record import Record
from trimnorm.simulation.result import Sensitivity
from trimnorm.simulation.rounder import Rounder
from trimnorm.simulation.top1 import agreement, predict, true_classes


def recipe_named(name: str) -> Recipe:
    """Return a runtime's recipe, or one that has this format on both sides."""
    try:
        return RECIPES.get(name) or choose_recipe(None, name, name)
    except UserError as error:
        raise UserError(f"{error}; or name a recipe: {', '.join(map(str, RECIPES))}") from None


def report_simulation(
    subject: Subject, recipe: Recipe, inspection: Inspection, destinations: Sequence[Path]
) -> None:
    """Print the results. Each page or JSON file of the inspection gets a twin for the format."""
    # One input that is far too large would set every scale.
    too_large = {x["id"] for x in inspection.to_dict()["suspects"] if x["reason"] == "too large"}
    first, left_out = [], []
    for batch in itertools.islice(subject.examples.batches(subject.feed), FEW_BATCHES):
        left_out += [name for name in batch.ids if name in too_large]
        if rows := [row for row, name in enumerate(batch.ids) if name not in too_large]:
            inputs, size = batch.inputs, len(batch.ids)
            if isinstance(inputs, list) and len(inputs) == size:  # a detector's images
                inputs = [inputs[row] for row in rows]
            else:
                inputs = map_tensors(lambda x: x[rows] if x.shape[:1] == (size,) else x, inputs)  # noqa: B023
            first.append(Batch(inputs, None, [batch.ids[row] for row in rows]))

    record, calibration = rank(subject.model, first, recipe, subject.forward)
    name = record["like"] or record["weights"]
    lines = _top1_lines(subject, recipe, record, calibration, sum(len(x.ids) for x in first))
    if left_out:
        lines.append(f"Left out of the scales and the ranking as too large: {listed(left_out, 4)}.")
    found = Sensitivity({**record, "model": subject.title})
    print("", *map(printable, lines), "", found, "", sep="\n", flush=True)
    for path in destinations:
        if path.suffix.lower() != ".csv":
            found.save(twin := path.with_stem(f"{path.stem}-{name}"))
            print(f"Wrote {twin}")


def _top1_lines(
    subject: Subject, recipe: Recipe, record: Record, calibration: Calibration, calibrated: int
) -> list[str]:
    """Compare the classes of the unrounded model, the rounded one, and the one with `skip`."""
    inventory, name = Inventory(subject.model), record["like"] or record["weights"]
    every, rounder = set(calibration.layers), Rounder(recipe, set(), calibration.ranges)
    variants = {"unrounded": set(), f"{name}, {count(len(every), 'layer')}": every}
    if 0 < record["needed"] < len(every):
        rest = every - set(inventory.matching(record["skip"]))
        variants[f"{name}, but for the worst {record['needed']}"] = rest

    def run(layers: set[str], batch: Batch) -> object:
        rounder.active = layers
        return subject.forward(subject.model, batch)

    examples = subject.examples.held_out or subject.examples
    with catch_products(inventory, rounder):
        runs = predict(subject, examples, [partial(run, layers) for layers in variants.values()])
    if runs is None:
        return ["No top-1: the model does not pick one class for each input."]
    unrounded = runs[0]
    truth, note = true_classes(unrounded, examples.classes)
    against = {"Top-1": truth} if truth else {}
    against["Same class as unrounded"] = unrounded.chosen
    rows = [
        [Cell(label), *(Cell(f"{agreement(each.chosen, other):.1%}") for other in against.values())]
        for label, each in zip(variants, runs, strict=True)
    ]
    table = Table("", [Cell("Model"), *map(numeric, against)], rows)
    held_out = subject.examples.held_out
    inputs = count(len(unrounded.chosen), "validation input" if held_out else "input")
    source = "from training" if held_out else "of them"
    scales = f", with scales set by {calibrated:,} {source}" if calibration.ranges else ""
    return [f"On {inputs}{scales}:", *table_lines(table), *[note] * bool(note)]
