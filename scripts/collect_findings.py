"""Write a study folder's summary to results/findings/NAME.jsonl, one line for each trial."""

import json
import statistics
import sys
from pathlib import Path

from trimnorm.study.reporting.results import lines_of
from trimnorm.study.store.records import TrialRecord, load_study

RESULTS = Path(__file__).parent.parent / "results/findings"


def summary(trial: TrialRecord) -> dict:
    evaluations = lines_of(trial, "eval")
    found = {
        "label": trial.label,
        "condition": trial.condition,
        "seed": trial.seed,
        "status": trial.status,
        "top1": [rounded(line["top1"]) for line in evaluations],  # after each epoch
        "train_loss": [rounded(line["train_loss"]) for line in evaluations],
    }
    if lines := lines_of(trial, "diagnostics"):
        first = lines[0]
        for name in first.keys() & {"gamma", "activations"}:  # over layers, at start and end
            found[name] = [median(line[name].values()) for line in (first, lines[-1])]
        if "gradients" in first:  # by depth, at the start
            found["gradients"] = [rounded(norm) for norm in first["gradients"].values()]
        for name in first.get("smoothness", ()):  # over the run
            found[name] = median(line["smoothness"][name] for line in lines)
    return found


def median(values) -> float | None:
    values = list(values)
    return None if None in values else rounded(statistics.median(values))


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")


def main() -> None:
    folder = Path(sys.argv[1])
    lines = [json.dumps(summary(trial), sort_keys=True) for trial in load_study(folder).trials]
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{folder.name}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
