"""Loading an old fused model extends `nn.Module.__setstate__`, for every module of the process."""

import copy

from torch import nn

import trimnorm.surgery.marks  # noqa: F401


class Rebuilt(nn.Module):
    def __getstate__(self):
        return {"width": 3}

    def __setstate__(self, state):
        super().__setstate__(state)
        super().__init__()


def test_module_that_builds_itself_after_its_state_is_set_can_still_be_copied():
    assert copy.deepcopy(Rebuilt()).width == 3
