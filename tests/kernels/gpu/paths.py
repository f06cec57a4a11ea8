"""Shrunken limits, under which a few thousand values reach each path of the Triton backend."""

from typing import NamedTuple

import torch

from tests.kernels.harness import Harness, channels_last
from trimnorm.kernels import dispatch, layout
from trimnorm.kernels.gpu.backend import Triton
from trimnorm.kernels.gpu.plan import Limits, plan_for

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Path(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # no size is a multiple of a tile's, so every edge is ragged
    interleaved: bool
    limits: Limits

    def arrange(self, x):
        return channels_last(x) if self.interleaved else x.contiguous()

    def harness(self, monkeypatch):
        x = self.arrange(torch.empty(self.shape))
        assert kind_of(plan_for(*layout.extent(x), 4, self.limits)) == self.kind
        monkeypatch.setitem(dispatch._loaded, "triton", Triton(self.limits))
        return Harness("triton", DEVICE)


def kind_of(plan):
    if plan.splits == 1:
        return "held" if plan.tile.held else "whole"
    return "split" if plan.splits <= plan.tile.parts else "split-and-joined"


_LOOPING = Limits(processors=1, held=32, warps=1)
_SPLITTING = _LOOPING._replace(few_tiles=1, most_tiles=5, processors=1)
PATHS = {
    "held-planar": Path("held", (5, 11, 3, 7), False, Limits(processors=1)),
    "held-interleaved": Path("held", (5, 12, 3, 7), True, Limits(processors=1)),
    "whole-planar": Path("whole", (7, 2, 10, 10), False, _LOOPING),
    "whole-interleaved": Path("whole", (5, 12, 3, 7), True, _LOOPING._replace(narrow=0)),
    "split-planar": Path("split", (7, 2, 7, 7), False, _SPLITTING._replace(few_tiles=2, narrow=0)),
    "split-interleaved": Path("split", (7, 3, 7, 7), True, _SPLITTING._replace(few_tiles=10)),
    "joined-interleaved": Path(
        "split-and-joined", (7, 3, 8, 8), True, _SPLITTING._replace(few_tiles=10, parts=2)
    ),
}
