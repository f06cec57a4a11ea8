"""The sentences and tables that the printed summary and the page share."""

import json
import textwrap

from trimnorm.common.tables import Cell, Table, numeric, printable, table_lines
from trimnorm.common.words import count, listed
from trimnorm.simulation.record import Layer, Point, Record

_PRINTED_LAYERS = 10


def title(record: Record) -> str:
    sides = {"activations": record["activations"], "weights": record["weights"]}
    formats = " and ".join(f"{name or 'wide'} {side}" for side, name in sides.items())
    return f"{record['model']} with {formats}"


def method(record: Record) -> str:
    scales = f'Scales: "{record["scale"]}".' if record["scale"] else "Nothing is scaled."
    if blocks := record["block_size"]:
        scales = f"Blocks of {blocks} share a scale."
    if record["measure"] == "output":
        return f"Harm is the output's change, as a share of its deviation. {scales}"
    direction = "higher" if record["higher_is_better"] else "lower"
    return (
        f"Harm is how much worse the score is than the wide model's {record['wide_score']:.4g}; "
        f"{direction} scores count as better. {scales}"
    )


def verdict(record: Record) -> str:
    points = {point["wide"]: point for point in record["recovery"]}
    needed, layers = record["needed"], count(len(record["layers"]), "layer")
    limit = f"the tolerance of {written(record, record['tolerance'])}"
    harm = points[0]["harm"]
    outcome = "the result is not finite" if harm is None else f"the harm is {written(record, harm)}"
    text = f"With {layers} rounded {outcome}"
    if not needed:
        text += f", within {limit}."
        if harm is not None and harm < -record["tolerance"] and record["higher_is_better"]:
            text += " Rounding raised the score: if that is a loss, pass higher_is_better=False."
        return text
    if needed == len(record["layers"]):
        return f"{text}. Only keeping every layer wide brings it within {limit}."
    return (
        f"{text}. Keeping the worst {needed} wide brings it to "
        f"{written(record, points[needed]['harm'])}, within {limit}."
    )


def left_out(record: Record) -> str:
    names = record["unrounded"]
    return f"Not rounded, or never called: {listed(names, 12)}." if names else ""


def skip_argument(record: Record) -> str:
    quoted = (
        json.dumps(name, ensure_ascii=False) if name.isprintable() else repr(name)
        for name in record["skip"]
    )
    return f"skip=[{', '.join(quoted)}]"


def written(record: Record, harm: float | None) -> str:
    if harm is None:
        return "not finite"
    return f"{harm:.2%}" if record["measure"] == "output" else f"{harm:.3g}"


def layer_table(record: Record, most: int | None = None) -> Table:
    layers = record["layers"][:most]
    rows = [
        [Cell(layer["name"] or "the model"), Cell(layer["type"]), *figures]
        for layer, figures in zip(layers, _figures(record, layers), strict=True)
    ]
    return Table("", [Cell("Layer"), Cell("Type"), *_headings(record)], rows)


def recovery_table(record: Record) -> Table:
    points = record["recovery"]
    rows = [
        [Cell(str(point["wide"])), *figures, Cell("enough" * (point["wide"] == record["needed"]))]
        for point, figures in zip(points, _figures(record, points), strict=True)
    ]
    return Table("", [Cell("Layers kept wide"), *_headings(record), Cell("")], rows)


def summarise(record: Record) -> str:
    layers = len(record["layers"])
    which = f"The worst {_PRINTED_LAYERS} of {layers}" if layers > _PRINTED_LAYERS else "The layers"
    parts = [
        [title(record), *_wrapped(method(record))],
        [f"{which}, each rounded alone:", *table_lines(layer_table(record, _PRINTED_LAYERS))],
        ["All rounded but the worst:", *table_lines(recovery_table(record))],
        [*_wrapped(left_out(record)), *_wrapped(verdict(record))],
        ["For trimnorm.simulate:", skip_argument(record)],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in parts)


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)


def _headings(record: Record) -> list[Cell]:
    return [*[numeric("Score")] * (record["measure"] == "score"), numeric("Harm")]


def _figures(record: Record, entries: list[Layer] | list[Point]) -> list[list[Cell]]:
    worst = max([entry["harm"] or 0 for entry in entries] + [0]) or 1
    rows = []
    for entry in entries:
        score, harm = entry["score"], entry["harm"]
        scores = [Cell("" if score is None else f"{score:.4g}")] * (record["measure"] == "score")
        bar = 1 if harm is None else max(harm, 0) / worst
        rows.append([*scores, Cell(written(record, harm), bar=bar)])
    return rows
