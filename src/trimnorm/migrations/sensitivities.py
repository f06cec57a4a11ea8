"""Bring a stored sensitivity up to the current format."""

from trimnorm.report.result import Json


def upgrade(stored: Json) -> Json:
    """Version 1 rounded every layer alone, and knew no recipes, causes, smoothing or exports."""
    added = {"group": 1, "cause": None, "smoothable": False}
    return stored | {
        "format_version": 2,
        "like": None,
        "layers": [layer | added for layer in stored["layers"]],
        "smoothed": None,
        "products": [],
    }
