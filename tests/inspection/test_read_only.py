import subprocess
import sys

import pytest

# Numba tests each candidate for its cache by writing there, and permissions would not stop root.
WITHOUT_A_CACHE = """
from numba.core import caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse

import torch, trimnorm
from trimnorm.inspection.measure.passes import cpu_bits, extremes
assert isinstance(cpu_bits._largest._cache, caching.NullCache)
print(extremes(torch.tensor([1.0, -3.0])))
"""


@pytest.mark.slow
def test_the_inspector_loads_and_compiles_where_no_folder_is_writable():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_A_CACHE], text=True)
    assert printed.strip() == "(3.0, 0)"
