"""Findings about the inputs themselves: which are suspect, and what to do about them."""

import statistics
from collections.abc import Iterator

from trimnorm.common.words import count, listed
from trimnorm.guards.scoring import DEFAULT_LIMIT
from trimnorm.inspection.measure.suspects import TOO_MANY
from trimnorm.inspection.record import (
    REASONS,
    Finding,
    Level,
    Reason,
    Record,
    finding,
    suspects_for,
)
from trimnorm.inspection.words import figure, input_name, percent, size_text

_MANY = 0.05  # of the inputs; so many may well be a sound class of their own
_MEANINGS = {
    "too large": "too large",
    "too small": "too small (nearly flat, as when divided by 255 twice)",
    "not finite": "not finite (with a NaN or an inf)",
}
# It looks for the suspects afresh, since a loader that shuffles gives other indices each time.
_REESTIMATE = """\
import torch, trimnorm
# If the data do not fit in memory, a few thousand inputs will do.
x = torch.cat([b if torch.is_tensor(b) else b[0] for b in batches])
bad = {s["index"] for s in trimnorm.inspect(model, x.split(64)).to_dict()["suspects"]}
rest = x[[i for i in range(len(x)) if i not in bad]]
rest = rest.tensor_split(max(1, len(rest) // 64))
torch.optim.swa_utils.update_bn(rest, model, next(model.buffers()).device)"""


def unguarded_reasons(record: Record) -> set[Reason]:
    """Return the reasons of those suspects that reach the layers with no guard to repair them."""
    reasons = {each["reason"] for each in record["suspects"] or []}
    if guard := record["guard"]:
        reasons.discard("not finite")
        if (guard["shrunk"] or 0) >= len(suspects_for(record, "too large")):
            reasons.discard("too large")
    return reasons


def suspects(record: Record) -> Iterator[Finding]:
    """Count the suspects, name the worst of each kind, and say what would deal with them."""
    found, screening, guard = record["suspects"], record["screening"], record["guard"]
    judged = screening["judged"]
    if not found:
        if judged and not screening["isolated"] and not screening["gaps"]:
            text = (
                f"None of the {count(judged, 'input')} is out of scale or holds a NaN or an "
                "inf. Labels and targets are not checked; in training, trimnorm.StepGuard covers "
                "bad targets."
            )
            yield finding("no_suspects", "good", "No input is suspect", text)
        return

    sentences = []
    for reason in REASONS:
        if some := suspects_for(record, reason):
            worst, details = some[0], []
            if reason != "not finite":
                details.append(f"{size_text(worst)} the usual")
            if worst["channel"] is not None:
                value = "" if worst["value"] is None else f"{figure(worst['value'])} "
                details.append(f"{value}in channel {worst['channel']}")
            example = input_name(worst) + (f" ({', '.join(details)})" if details else "")
            verb, joint = ("is", ":") if len(some) == 1 else ("are", ", such as")
            sentences.append(f"{len(some):,} {verb} {_MEANINGS[reason]}{joint} {example}.")
    if screening["channel_dim"] != 1:
        sentences.append("The channels are the inputs' last dimension.")
    out_of_scale = len(found) - len(suspects_for(record, "not finite"))
    sizes = [each["size"] or 0 for each in suspects_for(record, "too large")]
    if judged and out_of_scale > max(_MANY * judged, 4):
        sentences.append(
            f"{percent(out_of_scale / judged)} is many, so look at some first: size alone cannot "
            "tell a broken input from one that is rightly loud or quiet."
        )
    elif sizes and statistics.median(sizes) < 2 * DEFAULT_LIMIT:
        sentences.append("Sound data with heavy tails reach such sizes too, so look at some first.")

    left, code = unguarded_reasons(record), None
    if guard:
        shrunk, repaired = guard["shrunk"], guard["repaired"]
        sentences.append(f"The model's SampleGuard shrank {shrunk:,} and repaired {repaired:,}.")
        advice = [] if left else ["Mend them when you can."]
        if "too large" in left and guard["has_learnt"]:
            advice.append("Some large ones got past it: mend them, or lower its limit.")
        elif "too large" in left:
            advice.append("It shrinks nothing until it has seen some batches in train mode.")
        if "too small" in left:
            advice.append("It lets small inputs pass, so mend or remove those.")
        action = " ".join(advice)
    elif left == {"too small"}:
        action = "If they are broken, mend or remove them. A guard lets small inputs pass."
    elif judged and len(sizes) >= TOO_MANY * judged:
        action = "If they are broken, mend or remove them. They are too many to leave to a guard."
    else:
        small = ", the small ones too" if "too small" in left else ""
        action = (
            "Mend or remove them, or add a guard. It shrinks inputs that are too large, repairs "
            f"NaN and inf, and lets all others pass{small}."
        )
        code = _add_guard(record)
    level: Level = "bad" if left - {"too small"} else "warn" if left else "note"
    title = count(len(found), "suspect input") + (f" among {judged:,}" if judged else "")
    yield finding("suspects", level, title, " ".join(sentences), action=action, code=code)


def gaps(record: Record) -> Iterator[Finding]:
    """Report a table's columns that are often missing, whose rows are not listed as suspects."""
    found = sorted(record["screening"]["gaps"], key=lambda gap: -gap["share"])
    columns = [
        (gap["marker"], f"channel {gap['channel']} ({percent(gap['share'])} of the rows)")
        for gap in found
    ]
    if marked := [f"{figure(marker)} in {column}" for marker, column in columns if marker]:
        title = f"One far value fills much of {count(len(marked), 'column')}"
        text = f"These lie far beyond the rest of their columns: {listed(marked, 4)}."
        action = "If it marks missing values, make those NaN, and fill them or add a guard."
        yield finding("markers", "warn", title, text, action=action)
    if with_nan := [column for marker, column in columns if marker is None]:
        title = f"Values are missing in {count(len(with_nan), 'column')}"
        text = f"NaN is common in {listed(with_nan, 4)}, so those rows are not listed as suspects."
        if record["guard"]:
            yield finding("gaps", "note", title, f"{text} The model's SampleGuard fills the gaps.")
        else:
            action = "Fill the gaps before they reach the model, or add a guard, which does that."
            yield finding("gaps", "bad", title, text, action=action, code=_add_guard(record))


def _add_guard(record: Record) -> str:
    """Return the line of code that guards the model, for the layout that its inputs have."""
    layout = ", channel_dim=-1" if record["screening"]["channel_dim"] == -1 else ""
    return f"guard = trimnorm.add_guard(model, batches{layout})"


def spoiled_statistics(record: Record) -> Iterator[Finding]:
    """Say how to mend batch norms' statistics that were gathered on inputs that are too large."""
    if not record["batch_norms"] or "too large" not in unguarded_reasons(record):
        return
    title = "If the model was trained on these inputs"
    text = "They inflated its batch norms' running variances, which spoils sound inputs' results."
    action = (
        "Re-estimate the statistics on the other inputs, with torch.optim.swa_utils.update_bn. "
        "That cannot undo harm to the weights."
    )
    code = _REESTIMATE if record["plain_batches"] else None
    yield finding("reestimate", "note", title, text, action=action, code=code)
