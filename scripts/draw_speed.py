"""Draw docs/images/speed.svg from the benchmark's results in results/."""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
LAYOUTS = ["NCHW", "channels-last"]
OPERATIONS = ["norm", "norm + ReLU", "norm + residual + ReLU"]
RUNS = [
    ("bench-cpu.json", "default allocator", "#0072b2"),
    ("bench-cpu-no-faults.json", "no page faults", "#7a8494"),
]


def bars(file: str) -> dict[str, float]:
    """Each bar's label and length."""
    results = json.loads((ROOT / "results" / file).read_text(encoding="utf-8"))
    tables = {table["title"]: table for table in results["tables"] if table["part"] != "compiled"}
    found = {}
    for layout in LAYOUTS:
        for operation in OPERATIONS:
            table = tables[f"ResNet-50 shapes: {operation}, {layout}, float32"]
            found[f"{operation}, {layout}"] = table["geometric_means"]["stock"]
        step = tables[f"Training step with fuse=True: batch 32, {layout}"]["rows"][-1]
        found[f"whole ResNet-50 step, {layout}"] = step["ratios"]["stock"][0]
    return found


def main() -> None:
    mpl.rcParams.update({"svg.hashsalt": "speed", "svg.fonttype": "none", "font.size": 10})
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    for offset, (file, label, colour) in zip((-0.2, 0.2), RUNS, strict=True):
        found = bars(file)
        places = [place + offset for place in range(len(found))]
        drawn = axes.barh(places, list(found.values()), 0.4, color=colour, label=label)
        axes.bar_label(drawn, fmt="%.2f", padding=-26, fontsize=8, color="white", weight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(found)), list(found))
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="upper right", fontsize=9)
    axes.set_title("Our time over stock PyTorch's on two CPU cores: lower is faster", fontsize=11)
    axes.set_xlabel("Layers: geometric mean over ResNet-50's shapes at batch 32")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/images/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
