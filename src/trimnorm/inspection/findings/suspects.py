"""Findings about the inputs themselves: which are suspect, and what to do about them."""

import statistics
from collections import Counter
from collections.abc import Iterator

from trimnorm.common.words import count, listed
from trimnorm.inspection.findings.finding import finding
from trimnorm.inspection.record import (
    REASONS,
    Finding,
    GuardFigures,
    Level,
    Reason,
    Record,
    suspects_for,
)
from trimnorm.inspection.words import input_name, percent, size_text
from trimnorm.layers.sample_scores import DEFAULT_LIMIT
from trimnorm.surgery.state import MANY_TOO_LARGE

_NAMED = 4  # for each reason; the list has them all
_MEANINGS = {
    "too large": "too large",
    "too small": "too small (nearly flat, as when divided by 255 twice)",
    "not finite": "not finite (with a NaN or an inf)",
}
_GUARD = """\
import torch, trimnorm
guard = trimnorm.SampleGuard({}).to(next(model.parameters()).device)
model = torch.nn.Sequential(guard, model)  # or x = guard(x)"""
# It looks for the suspects afresh, since a loader that shuffles gives other indices each time.
_REESTIMATE = """\
import torch, trimnorm
# If the data do not fit in memory, a few thousand inputs will do.
x = torch.cat([b if torch.is_tensor(b) else b[0] for b in batches])
bad = {s["index"] for s in trimnorm.inspect(model, x.split(64)).to_dict()["suspects"]}
rest = x[[i for i in range(len(x)) if i not in bad]]
rest = rest.tensor_split(max(1, len(rest) // 64))
torch.optim.swa_utils.update_bn(rest, model, next(model.buffers()).device)"""


def unguarded(record: Record) -> list[Reason]:
    """The reasons for which some suspects reach the layers as they are."""
    found = Counter(each["reason"] for each in record["suspects"])
    if guard := record["guard"]:
        del found["not finite"]
        if guard["has_learnt"] and _shrinks_all(guard, _large_sizes(record)):
            del found["too large"]
    return [reason for reason in REASONS if found[reason]]


def _large_sizes(record: Record) -> list[float]:
    return [each["size"] or 0 for each in record["suspects"] if each["reason"] == "too large"]


def _shrinks_all(guard: GuardFigures, sizes: list[float]) -> bool:
    """A watcher has no count of what the guard shrank, so it goes by the guard's limit."""
    if guard["shrunk"] is None:
        return all(size > guard["limit"] for size in sizes)
    return guard["shrunk"] >= len(sizes)


def suspects(record: Record) -> Iterator[Finding]:
    found, judged = record["suspects"], record["screening"]["judged"]
    if not found:
        if judged and not record["screening"]["isolated"]:
            text = (
                f"None of the {count(judged, 'input')} is too large, too small or not finite. "
                "Labels and targets are not checked."
            )
            yield finding("no_suspects", "good", "No input is suspect", text)
        return
    text = " ".join(_examples(record, reason) for reason in REASONS if suspects_for(record, reason))
    out_of_scale = len(found) - len(suspects_for(record, "not finite"))
    if judged and out_of_scale > max(MANY_TOO_LARGE * judged, _NAMED):
        text += (
            f" {percent(out_of_scale / judged)} is many, so look at some first: size alone cannot "
            "tell a broken input from one that is rightly loud or quiet."
        )
    elif (sizes := _large_sizes(record)) and statistics.median(sizes) < 2 * DEFAULT_LIMIT:
        text += " Sound data with heavy tails reach such sizes too, so look at some first."
    title = count(len(found), "suspect input") + (f" among {judged:,}" if judged else "")
    left, guard, code = unguarded(record), record["guard"], None
    if guard:
        text += f" {_what_it_catches(guard)}"
        action = "Mend them when you can." if not left else _beyond_the_guard(left, guard)
    elif left == ["too small"]:
        action = "If they are broken, mend or remove them. A SampleGuard lets small inputs pass."
    else:
        action = (
            "Mend or remove them, or train with a guard in front of the model. It shrinks inputs "
            "that are too large, repairs NaN and inf, and lets all others pass"
            f"{', the small ones too' * ('too small' in left)}."
        )
        code = _GUARD.format("channel_dim=-1" * record["screening"]["widths_vary"])
    harmful = set(left) - {"too small"}
    level: Level = "bad" if harmful else "warn" if left else "note"
    yield finding("suspects", level, title, text, action, code=code)


def _examples(record: Record, reason: Reason) -> str:
    found = suspects_for(record, reason)
    names = [
        input_name(each) + (f" ({size_text(each)})" if reason != "not finite" else "")
        for each in found
    ]
    verb = "is" if len(found) == 1 else "are"
    return f"{len(found):,} {verb} {_MEANINGS[reason]}: {listed(names, _NAMED, '{:,} more')}."


def _what_it_catches(guard: GuardFigures) -> str:
    text = "The model's SampleGuard repairs NaN and inf"
    if guard["has_learnt"]:
        text += (
            f", and shrinks an input beyond {guard['limit']:g} times the size that it has learnt"
        )
    if guard["shrunk"] is None:
        return f"{text}; trimnorm.status(model) counts them."
    return f"{text}. Here it shrank {guard['shrunk']:,} and repaired {guard['repaired']:,}."


def _beyond_the_guard(left: list[Reason], guard: GuardFigures) -> str:
    advice = []
    if "too large" in left:
        advice.append(
            "Some large ones got past it: mend them, or lower its limit."
            if guard["has_learnt"]
            else "It shrinks nothing until it has seen some batches in train mode."
        )
    if "too small" in left:
        advice.append("It lets small inputs pass, so mend or remove those.")
    return " ".join(advice)


def spoiled_statistics(record: Record) -> Iterator[Finding]:
    if not record["batch_norms"] or "too large" not in unguarded(record):
        return
    text = (
        "Inputs that are too large inflate the batch norms' running variances, which spoils the "
        "results on sound inputs too."
    )
    action = (
        "Re-estimate the statistics on the other inputs, with torch.optim.swa_utils.update_bn. "
        "That cannot undo harm to the weights."
    )
    title = "If the model was trained on these inputs"
    code = _REESTIMATE if record["plain_batches"] else None
    yield finding("reestimate", "note", title, text, action, code=code)
