"""Run the studies of docs/evidence/sample-guard.md, and update results/findings/guard.csv.

    python scripts/run_guard_findings.py [TASK ...] [--arms ARM ...]    # in the project's folder

Each study is the preset claim-guard-small with other data and another fault. It uses one core,
and goes on where it was stopped. After a change to the guard, delete runs/findings/guard and give
`--arms guard`: the other arms keep their figures. guard_tasks.py says what to install.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from trimnorm.study.reporting.results import lines_of
from trimnorm.study.spec.identity import assign_folders
from trimnorm.study.spec.plan import plan_study
from trimnorm.study.spec.source import read_source
from trimnorm.study.store.records import Trial, load_trial
from trimnorm.study.training.trial import run_trial

FOLDER = Path("runs/findings/guard")
RESULTS = Path("results/findings/guard.csv")

FAULTS = {
    "clean": ["data.corrupt_fraction=0", "arms.clipped=", "arms.removed="],  # those are the control
    "1% × 100": ["data.corrupt_fraction=0.01"],
    "5% × 10": ["data.corrupt_fraction=0.05", "data.corrupt_scale=10"],
    "15% never rescaled": ["data.corrupt_fraction=0.15", "data.corrupt_kind=unscaled"],
    "2% with a −9999": ["data.corrupt_fraction=0.02", "data.corrupt_kind=sentinel"],
    "1% with a NaN": ["data.corrupt_fraction=0.01", "data.corrupt_kind=nan"],
}


def own(data: str, model: str, *settings: str) -> list[str]:
    removed = ["data.image_size=", "data.augment=", "model.width="]
    names = [
        f"data.name=scripts/guard_tasks.py:{data}",
        f"model.name=scripts/guard_tasks.py:{model}",
    ]
    return [*removed, *names, *settings]


def regression(data: str, *settings: str) -> list[str]:
    return own(data, "mlp", "model.loss=torch.nn.functional:mse_loss", "train.lr=0.01", *settings)


COMPARED = {"images": [], "sensors": own("exercises", "cnn"), "table": regression("visits")}
# These run only the guard, and what it is held to.
UNITS = {"units": own("diamonds", "mlp", "model.args.raw=true")}
CLEAN = {
    "spending": regression("spending"),
    "student": regression("student", "data.args.linear=false"),
    "student-linear": regression("student", "data.args.linear=true"),
    "flags": regression("flags"),
    "loud": own("exercises", "cnn", "data.args.loud_share=0.03"),
}
TASKS = COMPARED | UNITS | CLEAN
ARMS = ["control", "filtered", "guard", "group", "clipped", "re-estimated", "removed"]
# Where five seeds leave the guard about a point behind, ten more tell whether that is chance.
REPEATED = [("units", "5% × 10"), ("units", "2% with a −9999")]


def trials(task: str, fault: str) -> list[Trial]:
    def planned(*more: str) -> list[Trial]:
        source = read_source("claim-guard-small", [*TASKS[task], *FAULTS[fault], *more])
        return assign_folders(plan_study(source)).trials

    found = [t for t in planned() if task in COMPARED or t.arm in ("control", "guard", "removed")]
    if (task, fault) in REPEATED:
        found += [t for t in planned(f"seeds={[*range(6, 16)]}") if t.arm in ("guard", "removed")]
    return found


def row(task: str, fault: str, trial: Trial) -> list[str]:
    """The score is top-1 or R², in percent; so is the share of samples that the guard caught."""
    record = load_trial(FOLDER, trial)
    score = record.metrics.get("r2", record.metrics.get("top1"))
    counts = sum((Counter(line.get("guarded")) for line in lines_of(record, "eval")), Counter())
    caught = 100 * counts["flagged"] / counts["samples"] if counts else None
    figures = ["" if figure is None else f"{figure:.4g}" for figure in (score, caught)]
    return [task, fault, trial.arm, str(trial.seed), record.status, *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--arms", nargs="+", default=ARMS)
    options = parser.parse_args()
    with RESULTS.open(encoding="utf-8") as file:  # by task, fault, arm and seed; the header too
        rows = {tuple(line[:4]): line for line in csv.reader(file)}
    for task in options.tasks:
        for fault in ["clean"] if task in CLEAN else FAULTS:
            for trial in trials(task, fault):
                if trial.arm in options.arms:
                    run_trial(FOLDER, trial, device="cpu", threads=1)
                    line = row(task, fault, trial)
                    rows[tuple(line[:4])] = line
            with RESULTS.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(rows.values())
            print(f"{task}, {fault}: done", flush=True)


if __name__ == "__main__":
    main()
