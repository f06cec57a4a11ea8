"""Turn an inspection's figures into verdicts, and into findings in plain words."""

from trimnorm.inspection.findings import formats, stability, suspects, tails
from trimnorm.inspection.record import Record

# Each takes the record and yields its findings, which are listed in this order.
_RULES = (
    suspects.suspects,
    suspects.gaps,
    stability.nonfinite,
    stability.spikes,
    suspects.spoiled_statistics,
    formats.massive_values,
    tails.outliers,
    tails.unjudged_layers,
    tails.flat_channels,
    tails.causes,
    formats.format_fits,
)


def judge(record: Record) -> None:
    """Fill in the record's verdicts on each layer and each format, and then its findings."""
    for layer in record["layers"]:
        layer["verdict"] = tails.verdict(layer)
    formats.add_verdicts(record)
    record["findings"] = [found for rule in _RULES for found in rule(record)]
