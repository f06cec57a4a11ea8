"""Finds, before any training, the mistakes that show only once the data and a model are built."""

import inspect
import traceback
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from warnings import catch_warnings

import torch

from trimnorm.common.replica import Replica
from trimnorm.datasets import load_data
from trimnorm.datasets.workers import workers_kept
from trimnorm.errors import UserError
from trimnorm.models import build_model
from trimnorm.study.arms.variant import make_variant
from trimnorm.study.store.records import Trial
from trimnorm.study.training.imports import imported_files
from trimnorm.study.training.runtime import repeatable, reseed
from trimnorm.study.training.trainer import Trainer
from trimnorm.tasks import build_task
from trimnorm.tasks.metrics import TRAIN_LOSS
from trimnorm.tasks.own_metrics import MetricError, load_comparison, metric_function

_TARGET_NAMES = {"y_true", "labels_true", "target", "targets", "label", "labels", "true", "truth"}


def trials_to_check(trials: Sequence[Trial]) -> list[Trial]:
    """One of each data set, model and norm. The first trial checks itself, but for its metrics.

    Those take a whole evaluation, so the others are checked without them.
    """
    kinds: dict[object, Trial] = {}
    for trial in trials:
        config, norm = trial.config, trial.config.norm
        arm = norm.norm, norm.compensate, repr(norm.args), config.train.rounds
        kinds.setdefault((config.data.uncorrupted(), config.model, arm), trial)
    first = [trial for trial in trials[:1] if _has_metrics(trial)]
    return first + [replace(t, metric_functions={}, judge_by=None) for t in [*kinds.values()][1:]]


def check_trial(trial: Trial, device: torch.device, threads: int | None) -> None:
    """Raises `UserError` only. A crash is left for the trial to meet and record."""
    base, config = Path(trial.base), trial.config
    try:
        # Loaded exactly as a trial would, since the next one may be handed this very copy.
        with repeatable(device, threads=threads, tf32=False):
            reseed(device, "data")
            data = load_data(config.data, base, device)
            # The trial builds these again, and warns then.
            with catch_warnings(action="ignore"), workers_kept():
                imported_files(trial)  # while they hold what this process has loaded
                _check_argument_order(trial)
                if config.model.loss or _has_metrics(trial):
                    _rehearse(trial, device)
                else:
                    build_task(config.model, data, base)
                    make_variant(build_model(config.model, data.info, base), config, base=base)
    except UserError:
        raise
    except MetricError as error:
        cause = error.__cause__ or error
        # An untrained model may well find no positive, and leave a ratio without a denominator.
        if not isinstance(cause, ArithmeticError):
            frames = traceback.extract_tb(cause.__traceback__)[1:2]  # the user's function
            where = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in frames)
            raise UserError(
                f"{error}{where}, when tried on the untrained model; mend it, or let it return "
                "NaN where it has no value"
            ) from cause
    except Exception:
        return


def check_judged(trial: Trial, measured: Collection[str]) -> None:
    if trial.judge_by not in (None, *measured):
        raise UserError(
            f'judge_by is "{trial.judge_by}", which is not measured for this data and model; '
            f"choose one of {', '.join(measured)}"
        )


def _check_argument_order(trial: Trial) -> None:
    """scikit-learn's metrics take the targets first, and most would give a wrong number."""
    for name, reference in trial.metric_functions.items():
        function = metric_function(name, reference, Path(trial.base))
        metric, parameters = load_comparison(function), []
        with suppress(ValueError):  # some that are written in C have no signature
            parameters = list(inspect.signature(metric).parameters)
        if parameters and parameters[0] in _TARGET_NAMES:
            raise UserError(
                f"{function.setting} takes {parameters[0]} first, but is called with (outputs, "
                "targets); name a function of your own that passes them on in the other order"
            )


def _has_metrics(trial: Trial) -> bool:
    return bool(trial.metric_functions or trial.judge_by)


def _rehearse(trial: Trial, device: torch.device) -> None:
    """Call the user's loss, and any metrics, on what the untrained model gives."""
    train = replace(trial.config.train, compile=False, calibration_batches=1)
    trainer = Trainer(replace(trial, config=replace(trial.config, train=train)), Replica(device))
    if _has_metrics(trial):
        check_judged(trial, [TRAIN_LOSS.key, *trainer.evaluate()])
    else:
        with closing(trainer.batches(0)) as batches, torch.no_grad():
            trainer.task.loss(trainer.model.eval(), trainer.prepared(next(batches)))
