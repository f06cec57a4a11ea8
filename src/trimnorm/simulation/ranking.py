"""`sensitivity`: round one layer at a time, then keep more and more of the worst wide."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

from trimnorm.common.layer_patterns import Layers
from trimnorm.common.state import in_mode
from trimnorm.errors import UserError
from trimnorm.formats import Format
from trimnorm.simulation.intercept import intercepted
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.outputs import OutputError
from trimnorm.simulation.record import FORMAT_VERSION, Record
from trimnorm.simulation.result import Sensitivity
from trimnorm.simulation.rounder import Scheme, checked_scheme
from trimnorm.simulation.run import Calibration, calibrated
from trimnorm.surgery.batches import Forward, check_batches, state_kept

_OUTPUT_TOLERANCE = 0.1  # of the output's deviation; docs/simulation.md has the evidence
_SCORE_TOLERANCE = 0.01  # of the wide model's score


def sensitivity(
    model: nn.Module,
    batches: Iterable[Any],
    activations: str | Format | None = "int8",
    weights: str | Format | None = "int8",
    *,
    score: Callable[[Any], Any] | None = None,
    higher_is_better: bool = True,
    tolerance: float | None = None,
    scale: str = "best",
    skip: Layers = None,
    block_size: int | None = None,
    forward: Forward | None = None,
) -> Sensitivity:
    """Rank the layers by the harm that rounding each one does, and find how many must stay wide.

    Args:
        batches: to calibrate on, read once. Without `score`, the harm is the change in the
            model's output on the first four, as a share of the output's deviation.
        score: `score(model)` gives a number, such as the accuracy on a few batches. It is called
            in eval mode without gradients: once for each layer, and a few times for the curve.
        higher_is_better: pass False if `score` is a loss.
        tolerance: the harm to accept. By default 1% of the wide model's score, or 0.1 without one.

    The other arguments are those of `simulate`.
    """
    scheme = checked_scheme(activations, weights, scale, block_size)
    check_batches(batches)
    _check(score, tolerance)
    record, calibration = rank(
        model, batches, scheme, forward, skip, score, higher_is_better, tolerance
    )
    if calibration.warning:
        warnings.warn(calibration.warning, stacklevel=2)
    if record["layers"] and not calibration.rounder.used:
        warnings.warn(
            "score never ran the model's layers, so its harms mean nothing; it must call the model "
            "that it is given, on data that can be read again",
            stacklevel=2,
        )
    return Sensitivity(record)


def rank(
    model: nn.Module,
    batches: Iterable[Any],
    scheme: Scheme,
    forward: Forward | None,
    skip: Layers = None,
    score: Callable[[Any], Any] | None = None,
    higher_is_better: bool = True,
    tolerance: float | None = None,
) -> tuple[Record, Calibration]:
    """What `sensitivity` finds, and the scales that it used."""
    inventory = Inventory(model)
    skipped = inventory.matching(skip)
    measure = score
    if measure is None:
        measure = OutputError(forward)
        batches = measure.keeping_the_first(batches)
    sign = -1 if score is not None and higher_is_better else 1

    def scored(layers: Iterable[str]) -> float:
        rounder.active = set(layers)
        with (
            intercepted(inventory, rounder),
            state_kept(model),
            in_mode(model, train=False),
            torch.no_grad(),
        ):
            value = _number(measure(model))
        progress.advance(task)
        return value

    def harm(value: float) -> float:
        return sign * (value - wide) + 0.0 if math.isfinite(value) else math.inf

    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("Calibrating", total=None)
        calibration = calibrated(model, inventory, scheme, skipped, batches, forward)
        rounder = calibration.rounder
        names = [name for name in inventory.layers if name in rounder.active]
        steps = 1 + len(names) + 2 * len(names).bit_length()
        progress.update(task, description="Rounding layer by layer", total=steps)
        wide = scored([])
        if not math.isfinite(wide):
            raise UserError(f"score gives {wide} before anything is rounded; it must be finite")
        if tolerance is None:
            tolerance = _OUTPUT_TOLERANCE if score is None else _SCORE_TOLERANCE * abs(wide)
        alone = {name: scored([name]) for name in names}
        names.sort(key=lambda name: -harm(alone[name]))

        def with_wide(count: int) -> float:
            rest = set(names) - set(inventory.matching(names[:count]))  # as `skip` would
            return scored(rest) if len(rest) > 1 else alone[rest.pop()] if rest else wide

        curve, needed = _recovery(len(names), with_wide, lambda value: harm(value) <= tolerance)
        progress.update(task, completed=steps)

    def figures(value: float) -> Any:
        finite = math.isfinite(value)
        return {"score": value if finite else None, "harm": harm(value) if finite else None}

    formats = scheme.activations, scheme.weights
    record: Record = {
        "format_version": FORMAT_VERSION,
        "model": type(model).__name__,
        "activations": scheme.activations.name if scheme.activations else None,
        "weights": scheme.weights.name if scheme.weights else None,
        "scale": scheme.scale if any(map(scheme.is_scaled, formats)) else None,
        "block_size": scheme.block_size,
        "measure": "output" if score is None else "score",
        "higher_is_better": sign < 0,
        "wide_score": wide,
        "tolerance": float(tolerance),
        "layers": [
            {"name": name, "type": type(inventory.layers[name]).__name__} | figures(alone[name])
            for name in names
        ],
        "recovery": [{"wide": count} | figures(curve[count]) for count in sorted(curve)],
        "needed": needed,
        "skip": skipped + names[:needed],
        "unrounded": calibration.unrounded,
    }
    return record, calibration


def _recovery(
    layers: int, with_wide: Callable[[int], float], suffices: Callable[[float], bool]
) -> tuple[dict[int, float], int]:
    """The score with 0, 1, 2, 4, ... layers wide, then bisected to the fewest that suffice."""
    counts = {0, layers, *(2**power for power in range(layers.bit_length()))}
    curve = {count: with_wide(count) for count in sorted(counts)}
    enough = min(count for count, value in curve.items() if suffices(value))
    too_few = max((count for count in curve if count < enough), default=-1)
    while enough - too_few > 1:
        middle = (enough + too_few) // 2
        curve[middle] = with_wide(middle)
        too_few, enough = (too_few, middle) if suffices(curve[middle]) else (middle, enough)
    return curve, enough


def _check(score: Any, tolerance: Any) -> None:
    if tolerance is not None and not (
        isinstance(tolerance, Real) and 0 <= float(tolerance) < math.inf
    ):
        raise UserError(f"tolerance must be a number from 0 up, got {tolerance!r}")
    if score is not None:
        try:
            inspect.signature(score).bind("model")
        except TypeError as error:
            raise UserError(
                f"score must be a function of the model alone ({error}); "
                "for example score=lambda model: accuracy(model, held_out)"
            ) from None


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(
            f"score must return one number, got {type(value).__name__}; return a mean, say"
        ) from None
