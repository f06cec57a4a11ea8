"""Inspection files of format 1, which both releases 0bb2c4b and 3876164 wrote.

Every stored key keeps its value. What a release did not measure is filled in as unknown.
"""

from trimnorm.inspection.record import largest
from trimnorm.report.result import Json


def upgrade_inspection(record: Json) -> Json:
    """Bring the JSON of an inspection or of a watcher from format 1 to format 2, in place."""
    # The earlier release checked no inputs, read no masks, and tried no scales.
    record = {
        "filterable": True,
        "layers_with_padding": [],
        "suspects": None,
        "screening": {"judged": 0, "isolated": 0, "widths_vary": False},
        "guard": None,
        "plain_batches": False,
        **record,
        "format_version": 2,
    }
    record["screening"].update(channel_dim=1, gaps=[])
    unscaled_only = {
        "verdict": "unknown",
        "scaled_underflow": None,
        "scaled_snr_db": None,
        "scaled_verdict": "unknown",
    }

    for layer in record["layers"]:
        layer["variance_floor"] = None
        for tensor in (layer, *layer["tensors"].values()):
            if "formats" in tensor:
                tensor.setdefault("peak", None)
                tensor["top_kurtosis"] = largest(tensor["kurtosis"])
                tensor["formats"] = {k: unscaled_only | fit for k, fit in tensor["formats"].items()}
        for worst in layer.get("worst_channels", []):
            for key in "mean", "std", "skew", "kurtosis":
                worst[key] = layer[key][worst["channel"]]

    suspects = list(record["suspects"] or [])
    if record["mode"] == "training":
        record.setdefault("all_spikes", record["spikes"])
        for spike in record["spikes"] + record["all_spikes"]:
            spike.setdefault("ids", None)
            suspects += spike.setdefault("suspects", [])
    for suspect in suspects:
        suspect.update(channel=None, value=None)
    return record
