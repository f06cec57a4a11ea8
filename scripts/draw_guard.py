"""Draw the figure on bad samples from results/findings/guard*.csv, and print the tables."""

import csv
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trimnorm.study.reporting.comparison import paired_difference

ROOT = Path(__file__).parent.parent
TITLES = {
    "images": "Images: accuracy (%)",
    "sensors": "Sensor traces: accuracy (%)",
    "table": "A table: R² (%)",
}
DRAWN = {
    "control": ("stock batch norm", "#8a93a3"),
    "filtered": ("the filter", "#e69f00"),
    "guard": ("SampleGuard", "#0072b2"),
    "removed": ("bad rows removed", "#009e73"),
}
SEEDS = 5  # any later ones repeat a few cells
BAR = 0.21  # of the distance between two faults

Scores = dict[int, float | None]  # by seed; None if it diverged
Cell = dict[str, Scores]  # by arm


def load() -> dict[str, dict[str, Cell]]:
    """By task, then by fault."""
    tasks = defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    with (ROOT / "results/findings/guard.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            score = float(row["score"]) if row["score"] else None
            seed = int(row["seed"])
            task = row["task"] + ", fresh seeds" * (seed > SEEDS)
            tasks[task][row["fault"]][row["arm"]][seed] = score
    for faults in tasks.values():  # clean data has nothing to clip or to remove
        if clean := faults.get("clean"):
            clean |= dict.fromkeys(["clipped", "removed"], clean["control"])
    return tasks


def mean(scores: Scores) -> float | None:
    """None if any seed diverged: the others would flatter the arm."""
    return None if None in scores.values() else statistics.fmean(scores.values())


def draw_task(axes: Axes, faults: dict[str, Cell]) -> None:
    top = max(mean(cell["removed"]) for cell in faults.values())
    for row, cell in enumerate(faults.values()):
        for place, (arm, (name, colour)) in enumerate(DRAWN.items()):
            score, y = mean(cell[arm]), row + (place - 1.5) * BAR
            length = max(score or 0, 0)
            axes.barh(y, length, 0.9 * BAR, color=colour, label=None if row else name)
            text = "diverged" if score is None else "below 0" if score < -0.05 else f"{length:.1f}"
            weight = "bold" if arm == "guard" else "normal"
            axes.text(length + 0.015 * top, y, text, va="center", fontsize=8, weight=weight)
    axes.set_yticks(range(len(faults)), faults)
    axes.set(xticks=[], xlim=(0, 1.15 * top), ylim=(len(faults) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(tasks: dict[str, dict[str, Cell]]) -> Figure:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    grid = figure.subplots(1, len(TITLES), sharey=True)
    for axes, (task, title) in zip(grid, TITLES.items(), strict=True):
        draw_task(axes, tasks[task])
        axes.set_title(title, loc="left", fontsize=10, weight="bold")
    grid[0].set_ylabel("Training samples")
    legend = grid[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(DRAWN), frameon=False)
    figure.supxlabel("On clean validation data; the mean of five seeds.", fontsize=9)
    return figure


def print_tables(tasks: dict[str, dict[str, Cell]]) -> None:
    for task, faults in tasks.items():
        for fault, cell in faults.items():
            means = (f"{arm} {mean(scores) or float('nan'):.1f}" for arm, scores in cell.items())
            gap = paired_difference(cell["guard"], cell["removed"])
            low, high = gap.interval or (gap.mean, gap.mean)
            print(f"{task}, {fault}: {', '.join(means)}")
            print(f"    guard minus removed: {gap.mean:+.2f} ({low:.2f}, {high:.2f})")


def print_sound_tables() -> None:
    cells = defaultdict(list)
    with (ROOT / "results/findings/guard-tables.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            cells[row["table"], row["form"], row["rows"], row["columns"]].append(row)
    for (table, form, rows, columns), seeds in cells.items():
        stock, guard, too_large = (
            statistics.fmean(float(seed[key]) for seed in seeds)
            for key in ("stock", "guard", "too_large")
        )
        print(
            f"{table} ({rows} × {columns}), {form}: stock {stock:.1f}, guard {guard:.1f} "
            f"({guard - stock:+.2f}), {too_large:.3f}% too large"
        )


def main() -> None:
    mpl.rcParams.update({"svg.hashsalt": "guard", "svg.fonttype": "none", "font.size": 9.5})
    tasks = load()
    draw(tasks).savefig(ROOT / "docs/images/guard.svg", metadata={"Date": None, "Creator": None})
    print_tables(tasks)
    print_sound_tables()


if __name__ == "__main__":
    main()
