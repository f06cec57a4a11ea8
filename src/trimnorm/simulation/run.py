"""`simulate`: calibrate, then round for as long as the block lasts."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trimnorm.common.layer_patterns import Layers
from trimnorm.common.words import listed
from trimnorm.formats import Format
from trimnorm.simulation.intercept import intercepted
from trimnorm.simulation.layers import Inventory
from trimnorm.simulation.rounder import Calibrator, Rounder, Scheme, checked_scheme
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
    rounder, _ = calibrated(model, inventory, scheme, inventory.matching(skip), batches, forward)
    with intercepted(inventory, rounder):
        yield model


def calibrated(
    model: nn.Module,
    inventory: Inventory,
    scheme: Scheme,
    skipped: list[str],
    batches: Iterable[Any],
    forward: Forward | None,
) -> tuple[Rounder, list[str]]:
    """A rounder for all that is not skipped, and the names of what it cannot round."""
    calibrator = Calibrator(scheme, inventory.layers.keys() - set(skipped))
    with intercepted(inventory, calibrator), state_kept(model):
        run_batches(model, batches, forward)

    missed = [name for name in inventory.layers if name in calibrator.active - calibrator.caught]
    unreached = [name for name in missed if name not in calibrator.called]
    unrounded = {name: kind for name, kind in inventory.others.items() if name not in skipped}
    unrounded |= {
        name: type(inventory.layers[name]).__name__ for name in missed if name in calibrator.called
    }
    calibrator.active -= unrounded.keys()
    notes = []
    if unrounded:
        names = [f"{name or 'the model'} ({kind})" for name, kind in unrounded.items()]
        notes.append(f"The weights of {listed(names, _MOST_NAMED)} are not rounded.")
    if unreached:
        notes.append(
            f"Calibration did not reach {listed(unreached, _MOST_NAMED)}: such a layer is rounded "
            "only if it is called later, with each input scaled by its own largest value."
        )
    if notes:
        warnings.warn(" ".join([*notes, "Add them to skip= to silence this."]), stacklevel=4)
    return calibrator.rounder(), [*unrounded, *unreached]
