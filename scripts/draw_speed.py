"""Draw docs/images/speed.svg from results/bench-cpu.json."""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
LAYOUTS = ["NCHW", "channels-last"]
OPERATIONS = ["norm", "norm + ReLU", "norm + residual + ReLU"]


def bars(results: dict) -> dict[str, tuple[float, list[float]]]:
    """Each bar's label, its length, and the single shapes behind it."""
    tables = {table["title"]: table for table in results["tables"]}
    found = {}
    for layout in LAYOUTS:
        for operation in OPERATIONS:
            table = tables[f"ResNet-50 shapes: {operation}, {layout}, float32"]
            shapes = [row["ratios"]["stock"][0] for row in table["rows"]]
            found[f"{operation}, {layout}"] = table["geometric_means"]["stock"], shapes
        step = tables[f"Training step with fuse=True: batch 32, {layout}"]["rows"][-1]
        found[f"whole ResNet-50 step, {layout}"] = step["ratios"]["stock"][0], []
    return found


def main() -> None:
    found = bars(json.loads((ROOT / "results/bench-cpu.json").read_text(encoding="utf-8")))
    mpl.rcParams.update({"svg.hashsalt": "speed", "svg.fonttype": "none", "font.size": 10})
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    for place, (mean, shapes) in enumerate(found.values()):
        axes.barh(place, mean, color="#9ecae1", height=0.7)
        axes.plot(shapes, [place] * len(shapes), ".", color="#08519c", markersize=5)
        axes.text(0.01, place, f"{mean:.2f}", va="center", weight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(found)), list(found))
    axes.invert_yaxis()
    axes.set_title("Our time over stock PyTorch's on two CPU cores: lower is faster", fontsize=11)
    axes.set_xlabel("Dots: ResNet-50's norm shapes at batch 32. Bars: their geometric mean.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/images/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
