import pytest
from hypothesis import given
from hypothesis import strategies as st

pytest.importorskip("triton")

from tests.kernels.gpu.paths import kind_of
from trimnorm.bench.cases import resnet50
from trimnorm.kernels.gpu.plan import Limits, plan_for

H100 = Limits(processors=132)
sizes = st.one_of(st.integers(1, 70), st.integers(1, 2**20), st.integers(0, 30).map(lambda n: 2**n))


@given(sizes, sizes, sizes, st.sampled_from([2, 4]))
def test_any_shape_is_covered_by_a_grid_that_cuda_accepts(rows, channels, plane, itemsize):
    plan = plan_for(rows, channels, plane, itemsize, H100)
    count, _, _, span = plan.sizes
    tile = plan.tile
    assert (plan.blocks - 1) * tile.width < channels <= plan.blocks * tile.width
    assert (plan.splits - 1) * span < count <= plan.splits * span
    assert plan.blocks < 2**31
    assert plan.splits < 2**16
    assert all(n.bit_count() == 1 for n in (tile.width, tile.length, tile.parts, plan.warps))
    assert not tile.held or tile.length >= count
    assert tile.wide or count * channels + span < 2**31
    # The kernels round these down to whole vectors, which must lose nothing.
    assert all(n % tile.pack == 0 for n in ((plane, span) if tile.planar else (channels,)))


@pytest.mark.parametrize(
    ("rows", "channels", "plane", "kind"),
    [
        (32, 2048, 7 * 7, "held"),
        (256, 1024, 1, "held"),
        (1, 10**7, 8, "held"),
        (256, 1024, 14 * 14, "whole"),
        (32 * 7 * 7, 2048, 1, "whole"),
        (32, 64, 112 * 112, "split"),
        (256 * 56 * 56, 64, 1, "split"),
        (32 * 7 * 7, 512, 1, "split"),
        (256 * 56 * 56, 16, 1, "split-and-joined"),
    ],
)
def test_common_shapes_take_the_documented_path(rows, channels, plane, kind):
    assert kind_of(plan_for(rows, channels, plane, 2, H100)) == kind


@pytest.mark.parametrize("batch", [32, 64, 256])
def test_channels_last_resnet_fills_the_gpu_with_one_tile(batch):
    plans = [plan_for(n * h * w, c, 1, 2, H100) for n, c, h, w in resnet50(batch)]
    assert min(plan.blocks * plan.splits for plan in plans) >= 128
    assert len({plan.tile for plan in plans}) == 1
