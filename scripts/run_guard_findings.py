"""Run the studies on bad samples of docs/findings.md, and write results/findings/guard.csv.

    python scripts/run_guard_findings.py [TASK ...]    # in the project's folder

Each study is the preset claim-guard-small with other data and another fault. It uses one core;
start it once for each core, and the copies share the trials. guard_tasks.py says what to install.
"""

import csv
import sys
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
# Where the guard ended over a point behind, ten fresh seeds tell whether that was chance.
REPEATED = [("units", "5% × 10"), ("units", "2% with a −9999")]


def trials(task: str, fault: str) -> list[Trial]:
    def planned(*more: str) -> list[Trial]:
        source = read_source("claim-guard-small", [*TASKS[task], *FAULTS[fault], *more])
        return assign_folders(plan_study(source)).trials

    found = [t for t in planned() if task in COMPARED or t.arm in ("control", "guard", "removed")]
    if (task, fault) in REPEATED:
        found += [t for t in planned(f"seeds={[*range(6, 16)]}") if t.arm in ("guard", "removed")]
    return found


def cells(tasks) -> list[tuple[str, str]]:
    return [(task, fault) for task in tasks for fault in (["clean"] if task in CLEAN else FAULTS)]


def row(task: str, fault: str, trial: Trial) -> list:
    """The score is top-1 or R², in percent; so is the share of samples that the guard caught."""
    record = load_trial(FOLDER, trial)
    score = record.metrics.get("r2", record.metrics.get("top1"))
    counts = sum((Counter(line.get("guarded")) for line in lines_of(record, "eval")), Counter())
    caught = 100 * counts["flagged"] / counts["samples"] if counts else None
    figures = [None if figure is None else f"{figure:.4g}" for figure in (score, caught)]
    return [task, fault, trial.arm, trial.seed, record.status, *figures]


def main() -> None:
    for wait in False, True:  # first the trials that no other copy is running
        for cell in cells(sys.argv[1:] or TASKS):
            for trial in trials(*cell):
                run_trial(FOLDER, trial, device="cpu", threads=1, wait=wait)
    rows = [row(*cell, trial) for cell in cells(TASKS) for trial in trials(*cell)]
    with RESULTS.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([["task", "fault", "arm", "seed", "status", "score", "caught"], *rows])


if __name__ == "__main__":
    main()
