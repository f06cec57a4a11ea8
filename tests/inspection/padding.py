"""What two inspections must share if they differ only in their padding."""

import numpy as np
import pytest

from trimnorm.inspection.record import tensors_of

_FIGURES = "values", "nonfinite", "mean", "std", "kurtosis", "max_z", "tail_fraction"
_PLACE = "index", "channel", "position", "grid"


def assert_same_figures(got, want, tolerance):
    assert [layer["name"] for layer in got["layers"]] == [layer["name"] for layer in want["layers"]]
    assert got["layers_with_padding"] == []
    for ours, theirs in zip(got["layers"], want["layers"], strict=True):
        for role, tensor in tensors_of(ours).items():
            other, where = tensors_of(theirs)[role], (ours["name"], role)
            for key in _FIGURES:
                figures = (np.array(each[key], float) for each in (tensor, other))
                np.testing.assert_allclose(*figures, tolerance, tolerance, err_msg=f"{where} {key}")
            assert tensor["peak"]["ratio"] == pytest.approx(other["peak"]["ratio"], tolerance)
            assert _places([tensor["peak"]]) == _places([other["peak"]]), where
        assert _places(ours["top_inputs"]) == _places(theirs["top_inputs"]), ours["name"]


def _places(hits):
    return [[hit[key] for key in _PLACE] for hit in hits]
