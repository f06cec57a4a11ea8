from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


class Executor(StrEnum):
    LOCAL = "local"
    RAY = "ray"


def sweep(
    study: Annotated[str, Argument(help="A study file, or a preset's name.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The study's folder.  [default: runs/NAME]")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.epochs=1."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the trials and estimate the time; write nothing.")
    ] = False,
    executor: Annotated[Executor, Option(help="Where the trials run.")] = Executor.LOCAL,
    address: Annotated[str | None, Option(help="The Ray cluster to join.")] = None,
    trial_index: Annotated[
        int | None, Option(metavar="N", help="Run only this trial, counting from 0.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    workers: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Trials at a time; 0 runs them in this process.  [default: one per GPU, or one]",
        ),
    ] = None,
    threads: Annotated[
        int | None,
        Option(min=1, metavar="N", help="CPU threads per trial.  [default: torch's, per worker]"),
    ] = None,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Write TensorBoard's files as training goes.")
    ] = False,
) -> None:
    """Train a study's variants with every seed, and compare them.

    The same command again runs only what is missing.
    """
    from rich.console import Console

    from trimnorm.study.dry_run import print_plan
    from trimnorm.study.spec.plan import plan_study
    from trimnorm.study.spec.source import read_source
    from trimnorm.study.sweep import Options, run_sweep

    planned = plan_study(read_source(study, overrides or ()))
    options = Options(out, executor, address, trial_index, device, workers, threads, tensorboard)
    if dry_run:
        print_plan(planned, options, Console())
    else:
        raise typer.Exit(run_sweep(planned, options, Console()))
