"""`simulate`: calibrate, then round for as long as the block lasts."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn

from trimnorm.common.layer_patterns import Layers
from trimnorm.common.words import listed
from trimnorm.formats import Format
from trimnorm.simulation.intercept import intercepted
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.rounder import MOST_GROWTH, Calibrator, Rounder, Scheme, checked_scheme
from trimnorm.surgery.batches import Forward, check_batches, run_batches, state_kept

_MOST_NAMED = 40


@contextmanager
def simulate(
    model: nn.Module,
    batches: Iterable[Any],
    activations: str | Format | None = "int8",
    weights: str | Format | None = "int8",
    *,
    scale: str = "best",
    skip: Layers = None,
    block_size: int | None = None,
    forward: Forward | None = None,
) -> Iterator[nn.Module]:
    """Within the block, the model's linear and convolution layers round their inputs and weights.

    Gradients pass straight through, and nothing is written to the model. A warning names whatever
    holds weights and is not rounded.

    Args:
        batches: to calibrate on, read once; of the kinds that `inspect` takes.
        activations, weights: a format for each, or None to leave that side alone.
        scale: "best" has the least squared rounding error; "max" maps the largest |value| to the
            format's largest. There is one for a layer's input, and one for each output channel.
        skip: the layers to keep wide: patterns for names or types, or a function of (name, layer).
        block_size: instead, this many input channels share a power of two, as in the MX formats.
        forward: called as `forward(model, batch)`, for batches of any other kind.
    """
    scheme, inventory = checked_scheme(activations, weights, scale, block_size), Inventory(model)
    check_batches(batches)
    found = calibrated(model, inventory, scheme, inventory.matching(skip), batches, forward)
    if found.warning:
        warnings.warn(found.warning, stacklevel=3)
    with intercepted(inventory, found.rounder):
        yield model
    if outgrown := found.rounder.outgrown():
        warnings.warn(
            f"In training, the inputs of {listed(outgrown, _MOST_NAMED)} grew to over "
            f"{MOST_GROWTH} times their calibrated size, and were clipped. Enter simulate anew "
            "now and then, such as for each epoch, to set the scales again.",
            stacklevel=3,
        )


class Calibration(NamedTuple):
    rounder: Rounder  # for all that is not skipped, and can be rounded
    unrounded: list[str]  # what cannot, or was never called
    warning: str  # names those


def calibrated(
    model: nn.Module,
    inventory: Inventory,
    scheme: Scheme,
    skipped: list[str],
    batches: Iterable[Any],
    forward: Forward | None,
) -> Calibration:
    calibrator = Calibrator(scheme, inventory.layers.keys() - set(skipped))
    with intercepted(inventory, calibrator), state_kept(model):
        run_batches(model, batches, forward)

    called = {inventory.modules[name] for name in calibrator.called}
    uncaught = calibrator.active - calibrator.caught
    missed = {name: layer for name, layer in inventory.layers.items() if name in uncaught}
    uncalled = [name for name, layer in missed.items() if layer not in called]
    unrounded = {name: kind for name, kind in inventory.others.items() if name not in skipped}
    unrounded |= {name: type(layer).__name__ for name, layer in missed.items() if layer in called}
    calibrator.active -= unrounded.keys()  # so that no ranking calls them harmless
    notes = []
    if unrounded:
        names = [f"{name or 'the model'} ({kind})" for name, kind in unrounded.items()]
        notes.append(f"The weights of {listed(names, _MOST_NAMED)} are not rounded.")
    if uncalled:
        notes.append(
            f"Calibration never called {listed(uncalled, _MOST_NAMED)}: such a layer stays wide "
            "unless it is called later, and then scales each input by its own largest value."
        )
    warning = " ".join([*notes, "Add them to skip= to silence this."]) if notes else ""
    return Calibration(calibrator.rounder(), [*unrounded, *uncalled], warning)
