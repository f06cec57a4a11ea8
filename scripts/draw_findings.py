"""Draw the figures of docs/evidence/papers.md from results/findings/."""

import json
from collections import defaultdict
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trimnorm.formats.analysis import fit_gaussian
from trimnorm.study.reporting.comparison import Difference, paired_difference

ROOT = Path(__file__).parent.parent
EARLY, FINAL = 0, -1
BLUE, GREY, ORANGE, GREEN, AMBER = "#0072b2", "#8a93a3", "#d55e00", "#009e73", "#e69f00"
DATA = {"fashion": "Fashion-MNIST", "cifar": "CIFAR-10"}
NETWORKS = {"lenet": "LeNet-5", "resnet": "ResNet-18"}
FORMATS = ["bfloat16", "float8_e4m3fn", "float6_e2m3fn", "float4_e2m1fn"]
SHORT = {
    "scaled target_std=": "σ = ",
    "shifted target_mean=": "mean ",
    " target_std=": ", σ = ",
}

Arms = dict[str, list[dict]]  # the trials by their arm's label; the control first


def load(study: str, **condition: object) -> Arms:
    arms = defaultdict(list)
    for line in (ROOT / f"results/findings/{study}.jsonl").read_text("utf-8").splitlines():
        trial = json.loads(line)
        if condition.items() <= trial["condition"].items():
            arms[trial["label"]].append(trial)
    return arms


def top1(trials: list[dict], epoch: int = FINAL) -> dict[int, float]:
    return {t["seed"]: t["top1"][epoch] for t in trials if t["status"] == "finished"}


def differences(arms: Arms, epoch: int = FINAL) -> dict[str, Difference | None]:
    control, *others = arms
    return {
        label: paired_difference(top1(arms[label], epoch), top1(arms[control], epoch), len(others))
        for label in others
    }


def draw_differences(axes: Axes, title: str, arms: Arms) -> None:
    for epoch, offset, colour in (EARLY, -0.17, GREY), (FINAL, 0.17, BLUE):
        for row, found in enumerate(differences(arms, epoch).values()):
            if found is not None:
                axes.plot(found.mean, row + offset, "o", color=colour, markersize=4)
                axes.plot(found.interval or [found.mean] * 2, [row + offset] * 2, color=colour)
    control, *others = arms
    for row, label in enumerate(others):
        if lost := len(arms[label]) - len(top1(arms[label])):
            where = axes.get_yaxis_transform()
            axes.text(0.01, row, f"{lost} diverged", color=ORANGE, va="center", transform=where)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(others)), map(shortened, others))
    axes.set_ylim(len(others) - 0.5, -0.5)
    early, final = (np.mean([*top1(arms[control], epoch).values()]) for epoch in (EARLY, FINAL))
    axes.set_title(f"{title}\ncontrol: {early:.1f}%, then {final:.1f}%")


def shortened(label: str) -> str:
    for long, short in SHORT.items():
        label = label.replace(long, short)
    return label


def save_panels(name: str, panels: dict[str, Arms], columns: int) -> None:
    rows, arms = -(-len(panels) // columns), max(map(len, panels.values()))
    figure = Figure(figsize=(10, rows * (0.85 + 0.2 * arms) + 0.3), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False)
    same_arms = len({tuple(panel) for panel in panels.values()}) == 1
    for index, (title, panel) in enumerate(panels.items()):
        draw_differences(grid.flat[index], title, panel)
        grid.flat[index].tick_params(labelleft=index % columns == 0 or not same_arms)
    figure.supxlabel(
        "Top-1 accuracy minus the control's, in points, with 95% intervals. "
        "Grey: after one epoch. Blue: at the end.",
        fontsize=9,
    )
    save(figure, name)


def save_density() -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    grid = figure.subplots(2, len(FORMATS), sharex=True, sharey="row")
    for name, (above, below) in zip(FORMATS, grid.T, strict=True):
        curve = np.geomspace(2**-10, 2**6, 129)
        above.plot(curve, [fit_gaussian(name, 0, std).snr for std in curve], color="black")
        above.set(title=name, xscale="log")
        arms = load("density", activation_format=name)
        by_std = sorted((float(label.partition("=")[2] or 1), label) for label in arms)
        for epoch, colour in (EARLY, GREY), (FINAL, BLUE):
            stds = [std for std, _ in by_std]
            seeds = [[*top1(arms[label], epoch).values()] for _, label in by_std]
            below.plot(stds, [*map(np.mean, seeds)], "o-", color=colour, markersize=4)
            below.vlines(stds, [*map(min, seeds)], [*map(max, seeds)], color=colour)
        below.set_xticks([2**-10, 2**-4, 1, 8, 64], ["1/1024", "1/16", "1", "8", "64"])
        below.minorticks_off()
    grid[0, 0].set_ylabel("Predicted SNR (dB)")
    grid[1, 0].set_ylabel("Top-1 accuracy (%)")
    figure.supxlabel(
        "σ. Grey: after one epoch. Blue: at the end. Bars span the five seeds.", fontsize=9
    )
    save(figure, "density")


def save_curves() -> None:
    panels = sigma_panels("-long")
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    grid = figure.subplots(2, len(panels), sharex=True)
    for (title, arms), (above, below) in zip(panels.items(), grid.T, strict=True):
        colours = ["black", BLUE, GREEN, AMBER, ORANGE]
        for (label, trials), colour in zip(arms.items(), colours, strict=True):
            for axes, metric in (above, "top1"), (below, "train_loss"):
                curve = np.median([trial[metric] for trial in trials], axis=0)
                axes.plot(range(1, len(curve) + 1), curve, color=colour, label=shortened(label))
        above.set_title(title)
        below.set(xticks=[1, 5, 10, 15, 20], ylim=(0, 2.5))
    grid[0, 0].set_ylabel("Top-1 accuracy (%)")
    grid[1, 0].set_ylabel("Training loss")
    grid[1, 0].legend(frameon=False)
    figure.supxlabel("Epoch. Each line is the median of five seeds.", fontsize=9)
    save(figure, "curves")


def save(figure: Figure, name: str) -> None:
    path = ROOT / f"docs/images/findings-{name}.svg"
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def sigma_panels(suffix: str = "") -> dict[str, Arms]:
    return {
        f"{images}, {network}": load(f"sigma-{data}-{model}{suffix}")
        for model, network in NETWORKS.items()
        for data, images in DATA.items()
    }


def control_panels() -> dict[str, Arms]:
    return {name: load("controls", precision=name) for name in ("float32", "float64")}


def lead_panels() -> dict[str, Arms]:
    panels = {}
    for epochs, suffix in (7, ""), (20, "-long"):
        for name in "float64", "float32":
            panels[f"{name}, {epochs} epochs"] = load(f"lead-{name}{suffix}")
        for name in FORMATS[1::2]:
            panels[f"{name}, {epochs} epochs"] = load(
                f"lead-narrow{suffix}", activation_format=name
            )
    return panels


def main() -> None:
    mpl.rcParams.update({"svg.hashsalt": "findings", "svg.fonttype": "none", "font.size": 8.5})
    mpl.rcParams.update({"axes.titlesize": 9, "axes.spines.top": False, "axes.spines.right": False})
    save_panels("sigma", sigma_panels(), columns=4)
    save_curves()
    save_panels("controls", control_panels(), columns=2)
    save_density()
    save_panels("lead", lead_panels(), columns=4)


if __name__ == "__main__":
    main()
