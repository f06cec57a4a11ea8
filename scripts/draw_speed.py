"""Draw docs/images/speed.svg from the benchmark's results in results/."""

import json
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
LAYOUTS = {"NCHW": "#0072b2", "channels-last": "#7a8494"}
OPERATIONS = ["norm", "norm + ReLU", "norm + residual + ReLU", "group norm"]
NETWORKS = {"resnet50": "ResNet-50", "mobilenet_v2": "MobileNetV2"}


def bars(tables: dict[str, Any], layout: str) -> dict[str, float]:
    """Each bar's label and length."""
    found = {}
    for operation in OPERATIONS:
        table = tables[f"ResNet-50 shapes: {operation}, {layout}, float32"]
        found[operation] = table["geometric_means"]["stock"]
    for row in tables[f"Training step with fuse=True: batch 32, {layout}"]["rows"]:
        if row["case"] in NETWORKS:
            found[f"whole {NETWORKS[row['case']]} step"] = row["ratios"]["stock"][0]
    return found


def main() -> None:
    results = json.loads((ROOT / "results/bench-cpu.json").read_text(encoding="utf-8"))
    tables = {table["title"]: table for table in results["tables"]}
    mpl.rcParams.update({"svg.hashsalt": "speed", "svg.fonttype": "none", "font.size": 10})
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for offset, (layout, colour) in zip((-0.2, 0.2), LAYOUTS.items(), strict=True):
        found = bars(tables, layout)
        places = [place + offset for place in range(len(found))]
        drawn = axes.barh(places, list(found.values()), 0.4, color=colour, label=layout)
        axes.bar_label(drawn, fmt="%.2f", padding=-26, fontsize=8, color="white", weight="bold")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(found)), list(found))
    axes.invert_yaxis()
    figure.legend(frameon=False, loc="outside right center", fontsize=9)
    figure.suptitle(
        "Our time over stock PyTorch's, on two CPU cores without page faults: lower is faster",
        fontsize=11,
    )
    axes.set_xlabel("Layers: geometric mean over ResNet-50's shapes at batch 32")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/images/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
