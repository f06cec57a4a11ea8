"""Redraw docs/images/speed.svg, and refill the tables of docs/evidence/speed.md.

Both come from results/bench-cpu.json, which `trimnorm bench --part speed --json FILE` writes. Each
table in the page follows a line `<!-- table: NAME -->`.
"""

import io
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from trimnorm.bench.records import Row, Spread, Table
from trimnorm.common.files import write_file

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs/evidence/speed.md"
LAYOUTS = {"NCHW": "#0072b2", "channels-last": "#7a8494"}
NETWORKS = {"resnet50": "ResNet-50", "mobilenet_v2": "MobileNetV2"}

# A row's label, and its table's title, with {} for the layout.
_SHAPES = "ResNet-50 shapes: "
DRAWN = {
    "norm": _SHAPES + "norm, {}, float32",
    "norm + ReLU": _SHAPES + "norm + ReLU, {}, float32",
    "norm + residual + ReLU": _SHAPES + "norm + residual + ReLU, {}, float32",
    "norm, threshold=None": _SHAPES + "norm, {}, float32, threshold=None",
    "norm + ReLU, threshold=None": _SHAPES + "norm + ReLU, {}, float32, threshold=None",
    "group norm, batch 8": _SHAPES + "group norm, {}, float32",
}
LISTED = DRAWN | {
    "group norm, batch 8, threshold=None": _SHAPES + "group norm, {}, float32, threshold=None",
    "norm, bfloat16": _SHAPES + "norm, {}, bfloat16",
    "norm, four detection shapes, batch 2": "Detection shapes: norm, {}, float32",
    "norm on the `torch` backend, four shapes, batch 8": (
        "ResNet-50's stages: norm, {}, float32, torch backend"
    ),
}
STEPS = "Training step with fuse=True: batch 16, {}"
EVALUATION = "Evaluation with fuse=True: batch 16, {}"


class Results:
    """The tables of one run."""

    def __init__(self, path: Path) -> None:
        self.tables = {}
        for table in json.loads(path.read_text(encoding="utf-8"))["tables"]:
            rows = []
            for row in table["rows"]:
                ratios = {peer: Spread(*ratio) for peer, ratio in row["ratios"].items()}
                rows.append(
                    Row(row["case"], row["ms"] and Spread(*row["ms"]), ratios, row["figures"])
                )
            self.tables[table["title"]] = Table(table["title"], rows)

    def mean(self, title: str) -> float:
        """The geometric mean of our time over the table's one peer."""
        (mean,) = self.tables[title].geometric_means().values()
        return mean

    def rows(self, start: str) -> dict[str, Row]:
        """The rows of the tables whose titles start so, by their case."""
        found = [table for title, table in self.tables.items() if title.startswith(start)]
        return {row.case: row for table in found for row in table.rows}

    def line(self, label: str, title: str, cell: Callable[[str], str]) -> list[str]:
        """A row of Markdown cells, one for each layout."""
        titles = [title.format(layout) for layout in LAYOUTS]
        return [label, *(cell(each) if each in self.tables else "not measured" for each in titles)]


def ratio(row: Row) -> str:
    (spread,) = row.ratios.values()
    return f"{spread.median:.2f} ± {(spread.high - spread.low) / 2:.2f}"


def layer_table(results: Results) -> list[list[str]]:
    def worst(title: str) -> str:
        row = max(results.tables[title].rows, key=lambda row: row.ratios["stock"].median)
        return f"{ratio(row)} ({row.case})"

    lines = [
        results.line(label, title, lambda t: f"{results.mean(t):.2f}")
        for label, title in LISTED.items()
    ]
    lines.insert(1, results.line("norm, worst shape", DRAWN["norm"], worst))
    planar, interleaved = (results.rows(f"Small layers: norm, {layout}") for layout in LAYOUTS)
    for case, row in planar.items():
        lines.append(
            [f"norm, {case}", ratio(row), ratio(interleaved[case]) if case in interleaved else ""]
        )
    return [["Layer", *LAYOUTS], *lines]


def network_table(results: Results) -> list[list[str]]:
    lines = []
    for case, name in NETWORKS.items():
        for label, title, key in [
            (f"{name}, training step", STEPS, case),
            (f"{name}, training step, threshold=None", STEPS, f"{case}, threshold=None"),
            (f"{name}, evaluation", EVALUATION, case),
        ]:
            lines.append(results.line(label, title, lambda t, key=key: ratio(results.rows(t)[key])))
        peak = lambda t, key=case: f"{results.rows(t)[key].figures['peak memory']:.2f}"  # noqa: E731
        lines.append(results.line(f"{name}, a step's peak memory", STEPS, peak))
    return [["Network", *LAYOUTS], *lines]


def tool_table(results: Results) -> list[list[str]]:
    lines = [["What", "Cost"]]
    for case, row in results.rows("Import, forward").items():
        lines.append([f"import and first call, {case}", f"{row.ms.median / 1e3:.1f} s"])
    for case, row in results.rows("SampleGuard's call").items():
        share = row.ratios["stock step"].median
        lines.append([f"`SampleGuard`, {case}", f"{share:.2%} of a ResNet-18 step"])
    for case, row in results.rows("Full inspection").items():
        lines.append([f"`inspect`, {case}", f"{ratio(row)} forward passes"])
    for case, row in results.rows("A watched training").items():
        lines.append([f"`watch`, {case}", f"{ratio(row)} of plain training"])
    return lines


def draw(results: Results) -> str:
    mpl.rcParams.update({"svg.hashsalt": "speed", "svg.fonttype": "none", "font.size": 10})
    figure = Figure(figsize=(8, 4.6), layout="constrained")
    axes = figure.subplots()
    for offset, (layout, colour) in zip((-0.2, 0.2), LAYOUTS.items(), strict=True):
        bars = {label: results.mean(title.format(layout)) for label, title in DRAWN.items()}
        steps = results.rows(STEPS.format(layout))
        for case, name in NETWORKS.items():
            bars[f"whole {name} step"] = steps[case].ratios["stock"].median
        places = [place + offset for place in range(len(bars))]
        drawn = axes.barh(places, list(bars.values()), 0.4, color=colour, label=layout)
        axes.bar_label(drawn, fmt="%.2f", padding=-26, fontsize=8, color="white", weight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(bars)), list(bars))
    axes.invert_yaxis()
    figure.legend(frameon=False, loc="outside right center", fontsize=9)
    figure.suptitle("Our time over stock PyTorch's, on two CPU cores: lower is faster", fontsize=11)
    axes.set_xlabel("Layers: geometric mean over ResNet-50's shapes")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(svg := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def main(path: Path) -> None:
    results, page = Results(path), PAGE.read_text(encoding="utf-8")
    for name, table in {
        "layers": layer_table,
        "networks": network_table,
        "tools": tool_table,
    }.items():
        heading, *lines = table(results)
        rows = [heading, ["---"] * len(heading), *lines]
        text = f"<!-- table: {name} -->\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)
        page = re.sub(rf"<!-- table: {name} -->\n\n(\|.*\n)*", text, page)
        print(text)
    write_file(PAGE, page)
    write_file(ROOT / "docs/images/speed.svg", draw(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "results/bench-cpu.json")
