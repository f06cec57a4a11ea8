"""Findings about infs, NaNs and spikes."""

from collections.abc import Iterator

from trimnorm.common.words import count
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.measure.spikes import FEWEST_STEPS
from trimnorm.inspection.record import Finding, Record
from trimnorm.inspection.words import named


def nonfinite(record: Record) -> Iterator[Finding]:
    if not (first := record["first_nonfinite"]):
        return
    when = f"{'step' if record['mode'] == 'training' else 'batch'} {first['batch']}"
    if first["layer"] is None:
        text = f"The model's input already holds one, in {when}."
        action = "Check the data and its preprocessing."
    else:
        text = f"The first is in the {first['tensor']} of {named([first['layer']])}, in {when}."
        action = {
            "input": "Look at what runs just before that layer.",
            "gradient": "Look at the loss and at what runs after that layer. If the loop uses a "
            "GradScaler, make sure that watch gets it as scaler=.",
        }.get(first["tensor"], "Check that layer's weights, and run it in float32 or bfloat16.")
    text += " The other figures leave such values out."
    layers = [] if first["layer"] is None else [first["layer"]]
    yield finding("nonfinite", "bad", "An inf or NaN appears", text, action, layers)


def spikes(record: Record) -> Iterator[Finding]:
    if record["mode"] != "training":
        return
    steps, skipped = count(record["steps"], "step"), record["scaler_overflows"]
    routine = (
        f" The GradScaler overflowed in {count(skipped, 'step')}; those are not counted."
        if skipped
        else ""
    )
    if not record["spikes"]:
        text = (
            "No maximum jumped far above its usual level. The first "
            f"{FEWEST_STEPS} steps only set that level.{routine}"
        )
        yield finding("no_spikes", "good", f"No spike in {steps}", text)
        return
    first = record["spikes"][0]
    height = (
        "stopped being finite"
        if first["nonfinite"]
        else f"reached {first['peak']:.3g}, against a usual {first['usual']:.3g}"
    )
    yield finding(
        "spikes",
        "bad",
        f"{count(record['spike_count'], 'spike')} in {steps}",
        f"At step {first['step']}, the {first['tensor']} of {named([first['layer']])} "
        f"{height}.{routine}",
        "Look at that step's batch, which is in watcher.spikes[0].args. If it is ordinary, "
        "lower the learning rate or clip the gradients.",
        list(dict.fromkeys(spike["layer"] for spike in record["spikes"])),
    )
