"""What `import trimnorm` does to the process."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Every attribute of torch's modules and of their classes, and the contents of its tables of hooks.
PROGRAM = """
import sys, types, torch

def attributes():
    found = {}
    for path, module in list(sys.modules.items()):
        if path.split(".")[0] == "torch" and type(module) is types.ModuleType:
            for name, value in list(vars(module).items()):
                found[path, name] = value
                if type(value) is type or type(value) is type(torch.Tensor):
                    found |= {(path, name, key): item for key, item in vars(value).items()}
    return found

def hooks():
    return {name: len(value) for name, value in vars(torch.nn.modules.module).items()
            if name.startswith("_global") and isinstance(value, dict)}

class LegacyFinder:
    def find_module(self, name, path=None):
        return None

if sys.version_info < (3, 12):
    sys.meta_path.insert(0, LegacyFinder())
before, hooks_before, finders = attributes(), hooks(), list(sys.meta_path)
state = torch.get_rng_state(), torch.get_num_threads()
import trimnorm
after = attributes()
assert [key for key in before if after.get(key, after) is not before[key]] == []
assert [key for key in after.keys() - before.keys() if len(key) == 3 and key[:2] in before] == []
assert hooks() == hooks_before
assert torch.equal(torch.get_rng_state(), state[0]) and torch.get_num_threads() == state[1]
assert not [f for f in sys.meta_path if f not in finders and "trimnorm" in type(f).__module__]
assert not {"timm", "torchvision", "opacus", "captum", "numba"} & set(sys.modules)

import opacus.validators
assert not opacus.validators.ModuleValidator.is_valid(trimnorm.FilteredBatchNorm2d(3))
"""


def test_import_changes_nothing_of_torchs_and_works_beside_a_legacy_finder():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
