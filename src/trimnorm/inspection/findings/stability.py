"""Findings about infs, NaNs and spikes."""

from collections.abc import Iterator

from trimnorm.common.words import count, listed
from trimnorm.inspection.findings.suspects import unguarded_reasons
from trimnorm.inspection.measure.spikes import FEWEST_STEPS
from trimnorm.inspection.record import LOSS, Finding, Record, finding, suspects_for
from trimnorm.inspection.words import input_name, tensor_name

_MOST_NAMED = 4
_STEP_GUARD = "steps = trimnorm.StepGuard(model, optimizer)"


def nonfinite(record: Record) -> Iterator[Finding]:
    """Report where the first inf or NaN appeared."""
    if not (first := record["first_nonfinite"]):
        return
    when = f"{'step' if record['mode'] == 'training' else 'batch'} {first['batch']}"
    if first["layer"] is None:
        text = f"The model's input already holds one, in {when}."
    else:
        text = f"The first is in {tensor_name(first['layer'], first['tensor'])}, in {when}."
    action, code = "Check that layer's weights, and run it in float32 or bfloat16.", None
    names = [input_name(each) for each in suspects_for(record, "not finite")]
    has_gaps = any(gap["marker"] is None for gap in record["screening"]["gaps"])
    if (names or has_gaps) and not record["guard"]:
        text += f" Not finite in the data: {listed(names, _MOST_NAMED)}." if names else ""
        action = ""  # the findings about the data say what to do
    elif first["tensor"] == LOSS:
        action = (
            "Check that step's targets, and the loss for a log or a division at zero. A StepGuard "
            "skips such steps, and can leave out the rows with bad targets."
        )
        code = f"{_STEP_GUARD}\nloss = criterion(*steps.sound(model(x), y))"
    elif first["tensor"].startswith("gradient"):
        action = (
            "Look at the loss and at what runs after that layer. If the loop uses a GradScaler, "
            "give it to watch as scaler=. A StepGuard skips such steps."
        )
        code = _STEP_GUARD
    elif first["tensor"] == "input":
        action = "Look at what runs just before that layer."
    text += " The other figures leave such values out."
    layers = [] if first["layer"] is None or first["tensor"] == LOSS else [first["layer"]]
    title = "An inf or NaN appears"
    yield finding("nonfinite", "bad", title, text, action=action, layers=layers, code=code)


def spikes(record: Record) -> Iterator[Finding]:
    """Report a watcher's first spike, and whether suspect inputs explain the spikes."""
    if record["mode"] != "training":
        return
    steps, overflows = count(record["steps"], "step"), ""
    if skipped := record["scaler_overflows"]:
        overflows = f" The GradScaler overflowed in {count(skipped, 'step')}, which do not count."
    if not record["spikes"]:
        text = (
            "No maximum jumped far above its usual level. The first "
            f"{FEWEST_STEPS} steps only set that level.{overflows}"
        )
        yield finding("no_spikes", "good", f"No spike in {steps}", text)
        return

    first, height = record["spikes"][0], "stopped being finite"
    if not first["nonfinite"]:
        height = f"reached {first['peak']:.3g}, against a usual {first['usual']:.3g}"
    text = f"At step {first['step']}, {tensor_name(first['layer'], first['tensor'])} {height}."
    if names := [input_name(each) for each in first["suspects"]]:
        text += f" Suspect in its batch: {listed(names, _MOST_NAMED)}."
    elif first["ids"]:
        text += f" Its batch has the ids {listed(first['ids'], _MOST_NAMED)}."
    if explained := sum(bool(spike["suspects"]) for spike in record["all_spikes"]):
        spiking = count(len(record["all_spikes"]), "spike")
        text += f" Suspects are in the batches of {explained:,} of {spiking}."
    if explained and unguarded_reasons(record):
        action = "Deal with the suspects first. For any spikes that remain, add a StepGuard."
    else:
        action = (
            "Look at that step's batch, in watcher.spikes[0].args, and at its targets. If they are "
            "ordinary, lower the learning rate. A StepGuard clips or skips such steps."
        )
    layers = dict.fromkeys(spike["layer"] for spike in record["spikes"] if spike["tensor"] != LOSS)
    title, text = f"{count(record['spike_count'], 'spike')} in {steps}", text + overflows
    yield finding("spikes", "bad", title, text, action=action, layers=layers, code=_STEP_GUARD)
