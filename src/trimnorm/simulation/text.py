"""The sentences and tables that the printed summary and the page share."""

import json
import math
import textwrap
from collections.abc import Sequence

from trimnorm.common.tables import Cell, Table, numeric, printable, table_lines
from trimnorm.common.words import count, listed
from trimnorm.simulation.record import Figures, Record

_PRINTED_LAYERS = 8
_WRAPPER = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
_HELPS = 0.7  # the share of the harm that may remain after a remedy that is worth advising


def summarise(record: Record) -> str:
    """The text that `print` shows. Its last line is the argument to paste."""

    def wrapped(*texts: str) -> list[str]:
        return [line for text in texts for line in _WRAPPER.wrap(text)]

    layers = len(record["layers"])
    which = f"The worst {_PRINTED_LAYERS} of {layers}" if layers > _PRINTED_LAYERS else "The layers"
    parts = [
        [title(record), *wrapped(method(record))],
        [f"{which}, each rounded alone:", *table_lines(layer_table(record, _PRINTED_LAYERS))],
        ["All rounded but the worst:", *table_lines(recovery_table(record))],
        wrapped(left_out(record), verdict(record), remedy(record)),
        ["For trimnorm.simulate:", skip_argument(record)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts)


def title(record: Record) -> str:
    if record["like"]:
        return f"{record['model']} in {record['like']}"
    inputs, weights = (record["activations"] or "unrounded", record["weights"] or "unrounded")
    return f"{record['model']} with {inputs} activations and {weights} weights"


def method(record: Record) -> str:
    """What the harm is, and how the operands were scaled."""
    if record["measure"] == "output":
        text = (
            "Harm is the output's change over each channel's deviation; class scores count a third."
        )
    else:
        direction = "higher" if record["higher_is_better"] else "lower"
        text = (
            f"Harm is how much worse the score is than the unrounded model's "
            f"{record['wide_score']:.4g}; {direction} scores count as better."
        )
    if record["block_size"]:
        text = f"Blocks of {record['block_size']} share a scale. {text}"
    elif record["scale"]:
        text = f'Scales: "{record["scale"]}". {text}'
    elif not record["like"]:
        text = f"Nothing is scaled. {text}"
    if any(layer["group"] > 1 for layer in record["layers"]):
        text += " A ~ marks an equal share of the harm of several layers, rounded together."
    return text


def verdict(record: Record) -> str:
    """Whether the model survives, and with how many layers in full precision."""
    harms = {point["wide"]: point["harm"] for point in record["recovery"]}
    needed, harm = record["needed"], harms[0]
    limit = f"the tolerance of {_written(record, record['tolerance'])}"
    outcome = (
        "the result is not finite" if harm is None else f"the harm is {_written(record, harm)}"
    )
    text = f"With {count(len(record['layers']), 'layer')} rounded {outcome}"
    if not needed:
        text += f", within {limit}."
        if harm is not None and harm < -record["tolerance"] and record["higher_is_better"]:
            text += " Rounding raised the score: if that is a loss, pass higher_is_better=False."
        return text
    if needed == len(record["layers"]):
        return f"{text}. Only keeping every layer in full precision brings it within {limit}."
    return (
        f"{text}. Keeping the worst {needed} in full precision brings it to "
        f"{_written(record, harms[needed])}, within {limit}."
    )


def remedy(record: Record) -> str:
    """What does the harm in the layers that must be kept, and whether `smooth` would help."""
    causes = [layer["cause"] for layer in record["layers"][: record["needed"]] if layer["cause"]]
    if not causes:
        return ""
    before = record["recovery"][0]["harm"]
    after = record["smoothed"]["harm"] if record["smoothed"] else None
    if after is not None and after <= max(record["tolerance"], _HELPS * (before or math.inf)):
        return (
            "trimnorm.smooth(model, batches) would help: in a trial, with all layers rounded, the "
            f"harm fell to {_written(record, after)}. Call it, then run sensitivity again."
        )
    text = "trimnorm.smooth would not help"
    if record["smoothed"]:
        text += f": in a trial, the harm was {_written(record, after)}"
    if causes.count("weights") > len(causes) / 2:
        text += ". Mostly the weights do the harm: give them more bits, or fine-tune in simulate"
    if causes.count("inputs") > len(causes) / 2 and record["scale"]:
        text += '. Mostly the inputs do the harm: like="torchao-int8" scales each token alone'
    return f"{text}."


def left_out(record: Record) -> str:
    names = record["unrounded"]
    return f"Not rounded, or never called: {listed(names, 12)}." if names else ""


def skip_argument(record: Record) -> str:
    """`skip=[...]`, as Python."""
    quoted = (
        json.dumps(name, ensure_ascii=False) if name.isprintable() else repr(name)
        for name in record["skip"]
    )
    return f"skip=[{', '.join(quoted)}]"


def layer_table(record: Record, most: int | None = None) -> Table:
    layers = record["layers"][:most]
    marks = ["~" * (layer["group"] > 1) for layer in layers]
    headings, figures = _figures(record, layers, marks)
    rows = [
        [
            Cell(layer["name"] or "the model"),
            Cell(layer["type"]),
            *cells,
            Cell((layer["cause"] or "") + " (smoothable)" * layer["smoothable"]),
        ]
        for layer, cells in zip(layers, figures, strict=True)
    ]
    return Table("", [Cell("Layer"), Cell("Type"), *headings, Cell("Cause")], rows)


def recovery_table(record: Record) -> Table:
    points = record["recovery"]
    headings, figures = _figures(record, points, [""] * len(points))
    rows = [
        [Cell(str(point["wide"])), *cells, Cell("enough" * (point["wide"] == record["needed"]))]
        for point, cells in zip(points, figures, strict=True)
    ]
    return Table("", [Cell("In full precision"), *headings, Cell("")], rows)


def _figures(
    record: Record, entries: Sequence[Figures], marks: list[str]
) -> tuple[list[Cell], list[list[Cell]]]:
    """The headings and the cells of the score, if the user gave one, and of the harm."""
    worst = max([entry["harm"] or 0 for entry in entries] + [0]) or 1
    rows = []
    for entry, mark in zip(entries, marks, strict=True):
        score, harm = entry["score"], entry["harm"]
        bar = 1 if harm is None else max(harm, 0) / worst
        cells = (
            Cell("" if score is None else f"{mark}{score:.4g}"),
            Cell(mark + _written(record, harm), bar=bar),
        )
        rows.append(cells)
    start = record["measure"] == "output"
    return [numeric("Score"), numeric("Harm")][start:], [list(cells[start:]) for cells in rows]


def _written(record: Record, harm: float | None) -> str:
    if harm is None:
        return "not finite"
    return f"{harm:.1%}" if record["measure"] == "output" else f"{harm:.3g}"
