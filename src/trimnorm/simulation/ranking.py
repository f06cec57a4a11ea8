"""`sensitivity`: round one layer at a time, then keep more and more of the worst unrounded."""

import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from numbers import Real
from typing import Any, Literal, SupportsFloat

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from trimnorm.common.batches import (
    Forward,
    check_batches,
    evaluating,
    map_tensors,
    run_batches,
    state_kept,
)
from trimnorm.common.layer_patterns import Layers
from trimnorm.errors import UserError
from trimnorm.formats import Format
from trimnorm.simulation.calibration import Calibration, calibrate
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.outputs import OutputChange, keep_first
from trimnorm.simulation.products import Product, catch_products
from trimnorm.simulation.recipes import Recipe, choose_recipe
from trimnorm.simulation.record import FORMAT_VERSION, Figures, LayerHarm, Record
from trimnorm.simulation.result import Sensitivity
from trimnorm.simulation.rounder import Rounder
from trimnorm.simulation.smoothing import smooth_until_undone

Score = Callable[[Any], SupportsFloat]  # of a model

_OUTPUT_TOLERANCE = 0.1  # docs/evidence/narrow-formats.md has the evidence
_SCORE_TOLERANCE = 0.01  # of the unrounded model's score
_SUSPICIOUS_GAIN = 0.05  # of that score: rounding does not improve a model by so much
_MOST_ALONE, _GROUPS, _SPARE_EVALUATIONS = 50, 16, 32


def sensitivity(
    model: nn.Module,
    batches: Iterable[object],
    activations: str | Format | None = "int8",
    weights: str | Format | None = "int8",
    *,
    like: str | None = None,
    score: Score | None = None,
    higher_is_better: bool | None = None,
    tolerance: float | None = None,
    scale: str = "best",
    skip: Layers = None,
    block_size: int | None = None,
    forward: Forward | None = None,
) -> Sensitivity:
    """Rank the layers by the harm that rounding does, and find the few to keep in full precision.

    Up to 50 layers are each rounded alone. More are rounded in 16 groups, and the worst groups are
    split. Then all are rounded but the worst 0, 1, 2, 4, ..., and a bisection finds the fewest that
    bring the harm within `tolerance`. If any are needed, `smooth` is tried too, and undone.

    Without `score`, the harm is the change in the worst of the model's outputs on the first four
    batches. Each channel's change is taken over its own deviation, and the channels that change
    most weigh most. Class scores count a third: those are `logits`, or the 100 or more outputs of
    a last layer. Of integers, the number that changed is taken over the number that are not
    the commonest. Masked scores, such as −1e9, are left out.

    Args:
        model: The model. It is left as it was.
        batches: The data to calibrate on, read once, as for `simulate`.
        activations: The format of the layers' inputs, as for `simulate`.
        weights: The format of the weights, as for `simulate`.
        like: A runtime's recipe, such as "torchao-int8", as for `simulate`.
        score: `score(model)` returns a number, such as the accuracy on a few batches. It is called
            in eval mode without gradients, some dozens of times. The harm is how far it falls.
        higher_is_better: Pass False if `score` is a loss. By default higher is better, but a score
            that rises by over 5% while the outputs are spoilt is refused as a likely loss.
        tolerance: The harm to accept: by default 1% of the unrounded score, or 0.1 without one.
        scale: As for `simulate`.
        skip: Layers to keep in full precision in any case, as for `simulate`.
        block_size: As for `simulate`.
        forward: Called as `forward(model, batch)`. What it returns is the output to compare.

    Returns:
        The ranking. Print it, save it, or pass its `skip` on.

    Examples:
        >>> found = trimnorm.sensitivity(model, batches, like="torchao-int8")
        >>> print(found)
        >>> found.skip
        ['lm_head']
    """
    recipe = choose_recipe(like, activations, weights, scale, block_size)
    check_batches(batches)
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise UserError(f"tolerance must be a number from 0 up, got {tolerance!r}")
    if score is not None:
        try:
            inspect.signature(score).bind("model")
        except TypeError as error:
            raise UserError(
                f"score must be a function of the model alone ({error}); "
                "for example score=lambda model: accuracy(model, held_out)"
            ) from None
    record, calibration = rank(
        model, batches, recipe, forward, skip, score, higher_is_better, tolerance
    )
    if calibration.warning:
        warnings.warn(calibration.warning, stacklevel=2)
    return Sensitivity(record)


def rank(
    model: nn.Module,
    batches: Iterable[object],
    recipe: Recipe,
    forward: Forward | None,
    skip: Layers = None,
    score: Score | None = None,
    higher_is_better: bool | None = None,
    tolerance: float | None = None,
) -> tuple[Record, Calibration]:
    """Do the work of `sensitivity`. Return what it finds, and the calibration that it used."""
    inventory, first = Inventory(model), list[object]()
    skipped = inventory.matching(skip)
    sign = -1 if score is not None and higher_is_better in (None, True) else 1

    def evaluate(measure: Score, rounder: Rounder, layers: Iterable[str]) -> float:
        rounder.active = set(layers)
        with state_kept(model), evaluating(model):
            value = measure(model)
        progress.advance(task)
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"score must return one number, got {type(value).__name__}; return a mean, say"
            ) from None

    def harm_with(layers: Sequence[str]) -> float:
        if (key := frozenset(layers)) not in harms:
            value = evaluate(measure, rounder, layers)
            harms[key] = sign * (value - wide) + 0.0 if math.isfinite(value) else math.inf
        return harms[key]

    def figures(harm: float) -> Figures:
        finite = math.isfinite(harm)
        return {"score": wide + sign * harm if finite else None, "harm": harm if finite else None}

    with Progress(console=Console(stderr=True), redirect_stdout=False) as progress:
        task = progress.add_task("Calibrating", total=None)
        calibration = calibrate(inventory, recipe, skipped, keep_first(batches, first), forward)
        names = list(calibration.layers)
        change = OutputChange(first, forward, calibration.output_sizes, calibration.input_widths)
        measure = score or change
        rounder = Rounder(recipe, set(), calibration.ranges)
        steps = 2 + min(len(names), _MOST_ALONE) + 2 * len(names).bit_length()
        progress.update(task, description="Rounding layer by layer", total=steps)

        with catch_products(inventory, rounder):
            wide, harms = evaluate(measure, rounder, []), {frozenset[str](): 0.0}
            if not math.isfinite(wide):
                raise UserError(f"score gives {wide} before anything is rounded; it must be finite")
            if tolerance is None:
                tolerance = _OUTPUT_TOLERANCE if score is None else _SCORE_TOLERANCE * abs(wide)
            total = harm_with(names)
            if names and not rounder.calls and score is not None:
                raise UserError(
                    "score never ran the model's layers; it must call the model that it is given, "
                    "on data that can be read again"
                )
            if higher_is_better is None and -total > max(tolerance, _SUSPICIOUS_GAIN * abs(wide)):
                changed = 0.0
                with suppress(UserError):  # a model with a score may have no output to compare
                    evaluate(change, rounder, [])
                    changed = evaluate(change, rounder, names)
                if changed > _OUTPUT_TOLERANCE:
                    raise UserError(
                        f"rounding spoils the outputs, yet raises the score from {wide:.4g} to "
                        f"{wide - total:.4g}; pass higher_is_better=False for a loss, else True"
                    )

            # Changes of the output add up as squares, and changes of a score as they are.
            power = 0.5 if score is None else 1
            groups = _measure_in_groups(names, harm_with, tolerance)
            shares = {
                name: harm_with(group) / len(group) ** power for name, group in groups.items()
            }
            names.sort(key=lambda name: -shares[name])

            def without_worst(count: int) -> float:
                inside = tuple(f"{name}." for name in names[:count])  # `skip` keeps those too
                return harm_with([name for name in names[count:] if not name.startswith(inside)])

            curve, needed = _recovery(len(names), without_worst, tolerance)

        causes = _causes(inventory, rounder, names, first, forward)
        smoothable, smoothed = set[str](), None
        if needed and not any(parameter.is_meta for parameter in model.parameters()):
            progress.update(task, description="Trying trimnorm.smooth")
            with ExitStack() as undo:
                with suppress(UserError):  # a model with a score may have no output to compare
                    smoothable, _ = smooth_until_undone(inventory, _copied(first), forward, undo)
                if smoothable:
                    ranges = calibrate(inventory, recipe, skipped, _copied(first), forward).ranges
                    with catch_products(inventory, trial := Rounder(recipe, set(), ranges)):
                        smoothed = figures(sign * (evaluate(measure, trial, names) - wide))
        progress.update(task, description="Ranked", completed=steps)

    layers: list[LayerHarm] = [
        {
            "name": name,
            "type": inventory.layers[name].kind,
            **figures(shares[name]),
            "group": len(groups[name]),
            "cause": causes.get(name),
            "smoothable": name in smoothable,
        }
        for name in names
    ]
    kept = [*skipped, *calibration.refused, *names[:needed]]
    if recipe.linear_multiples:  # torchao's filter meets a shared layer under each of its names
        kept = [path for name in kept for path in inventory.layers[name].paths]
    roundings = [each for each in (recipe.activations, recipe.weights) if each]
    scalings = {each.scaling for each in roundings if each.is_calibrated and not recipe.name}
    is_static = [(each.format.name, each.is_calibrated) for each in roundings] == [
        ("int8", True)
    ] * 2
    record: Record = {
        "format_version": FORMAT_VERSION,
        "model": type(model).__name__,
        "like": recipe.name,
        "activations": recipe.activations.format.name if recipe.activations else None,
        "weights": recipe.weights.format.name if recipe.weights else None,
        "scale": next(iter(scalings), None),
        "block_size": roundings[0].block_size if roundings else None,
        "measure": "output" if score is None else "score",
        "higher_is_better": sign < 0,
        "wide_score": wide,
        "tolerance": float(tolerance),
        "layers": layers,
        "recovery": [{"wide": count, **figures(curve[count])} for count in sorted(curve)],
        "needed": needed,
        "skip": kept,
        "unrounded": calibration.unrounded,
        "smoothed": smoothed,
        "products": [
            {
                "layer": site.layer,
                "sample": sample,
                "range": list(calibration.ranges[site]) if site in calibration.ranges else None,
                "peak": calibration.peaks.get(site, 0.0),
            }
            for site, sample in calibration.samples.items()
            if is_static
        ],
    }
    return record, calibration


def _measure_in_groups(
    names: list[str], harm_with: Callable[[Sequence[str]], float], tolerance: float
) -> dict[str, list[str]]:
    """Return, for each layer, the smallest group of neighbours with which it was rounded.

    A group whose harm exceeds the tolerance is always split. The worst of the others are split
    while the spare evaluations last.
    """

    def split(group: list[str], parts: int) -> list[list[str]]:
        return [
            group[len(group) * i // parts : len(group) * (i + 1) // parts] for i in range(parts)
        ]

    groups = split(names, len(names) if len(names) <= _MOST_ALONE else _GROUPS)
    spare = _SPARE_EVALUATIONS
    while several := [group for group in groups if len(group) > 1]:
        worst = max(several, key=harm_with)
        if harm_with(worst) <= tolerance and spare <= 0:
            break
        parts = split(worst, len(worst) if len(worst) <= 8 else 4)
        spare -= len(parts)
        groups = [group for group in groups if group is not worst] + parts
    return {name: group for group in groups for name in group}


def _recovery(
    layers: int, without_worst: Callable[[int], float], tolerance: float
) -> tuple[dict[int, float], int]:
    """Return the harm with 0, 1, 2, 4, ... layers unrounded, and bisect for the fewest that do."""
    counts = {0, layers, *(2**power for power in range(layers.bit_length()))}
    curve = {count: without_worst(count) for count in sorted(counts)}
    enough = min(count for count, harm in curve.items() if harm <= tolerance)
    too_few = max((count for count in curve if count < enough), default=-1)
    while enough - too_few > 1:
        middle = (enough + too_few) // 2
        curve[middle] = without_worst(middle)
        too_few, enough = (too_few, middle) if curve[middle] <= tolerance else (middle, enough)
    return curve, enough


def _causes(
    inventory: Inventory,
    rounder: Rounder,
    names: list[str],
    batches: list[object],
    forward: Forward | None,
) -> dict[str, Literal["inputs", "weights", "both"]]:
    """Say for each layer which operand's rounding makes over two thirds of its squared error."""
    errors: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def visit(product: Product) -> Tensor:
        exact = product.run(product.x, product.weight)
        if product.site.layer in names and exact.numel():
            inputs, weight = rounder.round_input(product), rounder.round_weight(product)
            for side, operands in enumerate([(inputs, product.weight), (product.x, weight)]):
                error = (product.run(*operands) - exact).where(exact.isfinite(), 0).float().norm()
                errors[product.site.layer][side] += error.nan_to_num().item() ** 2
        return exact

    with state_kept(inventory.model), catch_products(inventory, visit):
        run_batches(inventory.model, _copied(batches), forward)
    return {
        name: "inputs" if inputs > 2 * weights else "weights" if weights > 2 * inputs else "both"
        for name, (inputs, weights) in errors.items()
        if inputs or weights
    }


def _copied(batches: list[object]) -> list[object]:
    """Copy the batches, since a model may overwrite its input."""
    return [map_tensors(torch.clone, batch) for batch in batches]
