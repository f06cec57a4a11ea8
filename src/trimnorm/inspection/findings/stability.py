"""Findings about infs, NaNs and spikes."""

from collections.abc import Iterator

from trimnorm.common.words import count, listed
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.findings.suspects import unguarded
from trimnorm.inspection.measure.spikes import FEWEST_STEPS
from trimnorm.inspection.record import LOSS, Finding, Record, suspects_for
from trimnorm.inspection.words import input_name, tensor_name

_NAMED = 4


def nonfinite(record: Record) -> Iterator[Finding]:
    if not (first := record["first_nonfinite"]):
        return
    when = f"{'step' if record['mode'] == 'training' else 'batch'} {first['batch']}"
    names = [input_name(each) for each in suspects_for(record, "not finite")]
    if first["layer"] is None:
        text = f"The model's input already holds one, in {when}."
        action = "Check the data and its preprocessing."
    else:
        text = f"The first is in {tensor_name(first['layer'], first['tensor'])}, in {when}."
        action = {
            LOSS: "Check that step's targets, and the loss for a log or a division at zero.",
            "input": "Look at what runs just before that layer.",
            "gradient": "Look at the loss and at what runs after that layer. If the loop uses a "
            "GradScaler, make sure that watch gets it as scaler=.",
        }.get(first["tensor"], "Check that layer's weights, and run it in float32 or bfloat16.")
    if names and not record["guard"]:
        text += f" Not finite in the data: {listed(names, _NAMED)}."
        action = "Mend the data first, or guard the model."
    text += " The other figures leave such values out."
    layers = [] if first["layer"] is None or first["tensor"] == LOSS else [first["layer"]]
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
    text = f"At step {first['step']}, {tensor_name(first['layer'], first['tensor'])} {height}."
    action = (
        "Look at that step's batch, which is in watcher.spikes[0].args, and at its targets. If "
        "they are ordinary, lower the learning rate or clip the gradients."
    )
    if names := [input_name(each) for each in first["suspects"]]:
        text += f" Suspect in its batch: {listed(names, _NAMED)}."
    elif first["ids"]:
        text += f" Its batch has the ids {listed(first['ids'], _NAMED)}."
    if explained := sum(bool(spike["suspects"]) for spike in record["all_spikes"]):
        spiking = count(len(record["all_spikes"]), "spike")
        text += f" Suspects are in the batches of {explained:,} of {spiking}."
        if unguarded(record):
            action = "Deal with the suspects first, and see whether any spikes remain."
    layers = dict.fromkeys(spike["layer"] for spike in record["spikes"] if spike["tensor"] != LOSS)
    title = f"{count(record['spike_count'], 'spike')} in {steps}"
    yield finding("spikes", "bad", title, text + routine, action, layers)
