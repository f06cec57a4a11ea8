"""NumPy's numbers as JSON's: null stands for one that is not finite."""

import math
from typing import Any, SupportsFloat

import numpy as np


def number(value: SupportsFloat) -> float | None:
    return float(value) if math.isfinite(value) else None


def listed(values: np.ndarray) -> list[Any]:
    finite = np.isfinite(values)
    return (values if finite.all() else np.where(finite, values, np.array(None))).tolist()
