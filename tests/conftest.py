import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.kernels.harness import Harness

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


_GPU = torch.cuda.is_available()
_PLACES = [("reference", "cpu"), ("numba", "cpu"), ("triton", "cuda" if _GPU else "cpu")]


@pytest.fixture(params=_PLACES + [("reference", "cuda")] * _GPU, ids="-".join, scope="session")
def on(request):
    """Each backend in turn: Triton on the GPU if there is one, else in its interpreter."""
    return Harness(*request.param)
