import warnings

import pytest


@pytest.fixture(autouse=True)
def _only_expected_advice():
    """Most models here are trained and tiny. Tests of these warnings use `pytest.warns`."""
    warnings.filterwarnings("ignore", "the model is trained")
    warnings.filterwarnings("ignore", "with .* values to take statistics over")
