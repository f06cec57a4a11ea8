"""From figures to findings in plain words, each with what to do about it."""

from trimnorm.inspection.findings import formats, peaks, stability, suspects, tails
from trimnorm.inspection.record import FORMAT_VERSION, Record

# Each takes the record and yields its findings, which are shown in this order.
_RULES = (
    suspects.suspects,
    stability.nonfinite,
    stability.spikes,
    suspects.spoiled_statistics,
    peaks.massive_values,
    tails.outliers,
    tails.unjudged,
    tails.flat_channels,
    tails.causes,
    formats.formats,
)


def judge(record: Record) -> Record:
    """The record with a verdict for each layer and for each format's fit, and the findings."""
    record = record.copy()
    record["layers"] = [{**layer, "verdict": tails.verdict(layer)} for layer in record["layers"]]
    formats.add_verdicts(record)
    findings = [found for rule in _RULES for found in rule(record)]
    return {"format_version": FORMAT_VERSION, "findings": findings, **record}
