"""Find, before any training, the mistakes that show only once the data and a model are built."""

import inspect
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from warnings import catch_warnings

import torch

from trimnorm.common.replica import Replica
from trimnorm.common.user_code import describe_error
from trimnorm.datasets import load_data
from trimnorm.datasets.workers import workers_kept
from trimnorm.errors import UserError
from trimnorm.models import build_model
from trimnorm.study.arms.variant import make_variant
from trimnorm.study.store.records import Trial
from trimnorm.study.training.runtime import repeatable, reseed
from trimnorm.study.training.trainer import Trainer
from trimnorm.tasks import build_task
from trimnorm.tasks.metrics import TRAIN_LOSS
from trimnorm.tasks.own_metrics import MetricError, load_comparison, metric_function

_TARGET_NAMES = {"y_true", "labels_true", "target", "targets", "label", "labels", "true", "truth"}


def trials_to_check(trials: Sequence[Trial]) -> list[Trial]:
    """Return one trial of each data set, model and norm.

    The first to run checks itself, and is listed only if it has metrics to try. Those take a whole
    evaluation, so the others are listed without them.
    """
    kinds: dict[object, Trial] = {}
    for trial in trials:
        config, norm = trial.config, trial.config.norm
        arm = norm.norm, norm.compensate, repr(norm.args), config.train.rounds
        kinds.setdefault((config.data.uncorrupted(), config.model, arm), trial)
    first = [trial for trial in trials[:1] if trial.metric_functions or trial.judge_by]
    return first + [replace(t, metric_functions={}, judge_by=None) for t in [*kinds.values()][1:]]


def check_trial(trial: Trial, device: torch.device, threads: int | None) -> None:
    """Build a trial's model, and try the user's loss and metrics on it, untrained.

    Raises:
        UserError: for a mistake. Any other crash is left for the trial to meet and record.
    """
    base, config = Path(trial.base), trial.config
    try:
        # Loaded exactly as a trial would, since the next one may be handed this very copy.
        with repeatable(device, threads=threads, tf32=False):
            reseed(device, "data")
            data = load_data(config.data, base, device)
            # The trial builds these again, and warns then.
            with catch_warnings(action="ignore"), workers_kept():
                _check_argument_order(trial)
                if trial.metric_functions or trial.judge_by:
                    check_judged(trial, [TRAIN_LOSS.key, *quick_trainer(trial, device).evaluate()])
                elif config.model.loss:
                    trainer = quick_trainer(trial, device)
                    with closing(trainer.batches(0)) as batches, torch.no_grad():
                        trainer.task.loss(trainer.model.eval(), trainer.prepared(next(batches)))
                else:
                    build_task(config.model, data, base)
                    make_variant(build_model(config.model, data.info, base), config, base=base)
    except UserError:
        raise
    except MetricError as error:
        cause = error.__cause__ or error
        # An untrained model may well find no positive, and leave a ratio without a denominator.
        if not isinstance(cause, ArithmeticError):
            raise UserError(
                f"{str(error).partition(' raised ')[0]} raised {describe_error(cause)}, when tried "
                "on the untrained model; mend it, or let it return NaN where it has no value"
            ) from cause
    except Exception:
        return


def quick_trainer(trial: Trial, device: torch.device) -> Trainer:
    """Build a trial's trainer for a few calls, without compiling or calibrating at length."""
    train = replace(trial.config.train, compile=False, calibration_batches=1)
    return Trainer(replace(trial, config=replace(trial.config, train=train)), Replica(device))


def check_judged(trial: Trial, measured: Collection[str]) -> None:
    """Refuse a `judge_by` that is not among the metrics that a trial gives."""
    if trial.judge_by not in (None, *measured):
        raise UserError(
            f'judge_by is "{trial.judge_by}", which is not measured for this data and model; '
            f"choose one of {', '.join(measured)}"
        )


def _check_argument_order(trial: Trial) -> None:
    """Refuse a metric that takes the targets first, as scikit-learn's do: it would be wrong."""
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
