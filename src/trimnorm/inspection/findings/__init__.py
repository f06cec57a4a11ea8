"""From figures to findings in plain words, each with what to do about it."""

from dataclasses import asdict

from trimnorm.inspection.findings import formats, stability, tails
from trimnorm.inspection.findings.finding import Record

_RULES = (
    stability.nonfinite,
    stability.spikes,
    tails.outliers,
    tails.unjudged,
    tails.flat_channels,
    tails.causes,
    formats.float16,
    formats.float8,
)


def judge(record: Record) -> Record:
    """The record with a verdict for each layer, and the findings."""
    layers = [{**layer, "verdict": tails.verdict(layer)} for layer in record["layers"]]
    record = {**record, "layers": layers}
    return {"findings": [asdict(found) for rule in _RULES for found in rule(record)], **record}
