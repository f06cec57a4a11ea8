"""The guard among the rest of PyTorch."""

import copy
import math
import os
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import trimnorm
from trimnorm import SampleGuard
from trimnorm.errors import UserError


def network(**options):
    return nn.Sequential(SampleGuard(**options), nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4))


def spoiled(size=32):
    x = torch.randn(size, 2, 10)
    x[1] *= 1e25
    x[2, 0, 0] = math.nan
    return x


@pytest.fixture
def model():
    model = network()
    model(spoiled())
    return model.eval()


def test_it_compiles_whole_from_its_first_batch_and_then_no_more():
    torch.compiler.reset()
    eager = network()
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for step in range(18):
        x = spoiled(96)
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            assert_close(compiled(x), eager(x))
        assert torch.equal(model[0].flagged, eager[0].flagged)
    assert_close(model.state_dict(), eager.state_dict(), rtol=1.3e-6, atol=1e-5)  # float32's
    assert trimnorm.status(model).guards == trimnorm.status(eager).guards


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_guard_at_any_batch_size(model, strict):
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(
        model, (torch.randn(4, 2, 10),), None, dynamic_shapes=shapes, strict=strict
    )
    x = spoiled(7)
    assert_close(exported.module()(x), model(x))


@pytest.mark.parametrize("shape", [(2, 10), (20,)])
def test_onnx_runtime_guards_too(shape):
    model = SampleGuard()
    model(spoiled().view(-1, *shape))
    shapes = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.onnx.export(
        model.eval(), (torch.randn(4, *shape),), dynamic_shapes=shapes, verbose=False
    )
    x = spoiled(7).view(-1, *shape)
    assert_close(program(x)[0], model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_traces_made_on_clean_data_guard_too(model):
    x = spoiled()
    assert_close(torch.jit.trace(model, torch.randn(4, 2, 10))(x), model(x))
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_training_never_needs_a_value_on_the_host():
    """A meta tensor has no values, so whatever would wait for a GPU raises."""
    guard = SampleGuard().to("meta")
    for x in torch.empty(17, 96, 2, 10, device="meta"):
        assert guard(x).shape == x.shape
    assert len(guard(list(x))) == guard.flagged.numel() == 96


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_counts_a_batch_once_and_gives_the_same_gradients(reentrant):
    plain = network()
    model = copy.deepcopy(plain)
    for _ in range(3):
        x = spoiled().requires_grad_()
        plain(x).pow(3).sum().backward()
        checkpoint(model, x, use_reentrant=reentrant).pow(3).sum().backward()
    assert torch.equal(model[1].weight.grad, plain[1].weight.grad)
    assert_close(model[0].state_dict(), plain[0].state_dict(), rtol=0, atol=0)
    assert trimnorm.status(model).guards[0].samples == 96


def test_convert_and_revert_keep_it(model):
    x = spoiled()
    expected = model(x)
    assert_close(trimnorm.revert(trimnorm.convert(model, threshold=None))(x), expected)


def policy():
    return nn.Sequential(SampleGuard(), nn.Linear(6, 2))


def observations(size=64):
    return 1_700_000_037 + torch.randn(size, 6, dtype=torch.float64)


def assert_guards_alike(guard, other):
    x = observations()
    x[1, 0], x[2, 3] = -9999, math.nan
    assert_close(other.eval()(x), guard.eval()(x), rtol=0, atol=0.5)
    assert other.flagged.nonzero().flatten().tolist() == [1, 2]


AVERAGES = {
    "AveragedModel": lambda model: AveragedModel(model),
    "of the buffers too": lambda model: AveragedModel(
        model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True
    ),
    "timm": lambda model: ModelEmaV3(model, decay=0.9999),
}


@pytest.mark.parametrize("make", AVERAGES.values(), ids=AVERAGES)
def test_an_average_made_before_training_guards_alike(make):
    model = policy().double()
    average = make(model)
    for _ in range(40):
        model(observations())
        getattr(average, "update_parameters", getattr(average, "update", None))(model)
    assert_guards_alike(model[0], average.module[0])


def test_a_target_network_needs_only_the_running_buffers():
    model, target = policy().double(), policy().double().eval()
    model(observations())
    for (name, buffer), value in zip(target.named_buffers(), model.buffers(), strict=True):
        if "running_" in name:
            buffer.data.mul_(0).add_(value)
    row = observations(1)[0]
    row[2] = -9999
    assert torch.equal(target[0](row), model[0].eval()(row))
    assert_guards_alike(model[0], target[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads_into_a_fresh_model(tmp_path):
    model, fresh = policy().double(), policy().double()
    model(observations())
    dcp.save(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    state = fresh.state_dict()
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    assert_guards_alike(model[0], fresh[0])


def test_it_learns_through_the_replicas_of_data_parallel():
    guard = SampleGuard()
    for _ in range(20):
        guard._replicate_for_data_parallel()(observations())
    assert guard(torch.full((1, 6), -9999.0).double()).min() > 1_700_000_000
    assert trimnorm.status(guard).guards[0].samples == 1281


def test_a_state_dict_loads_whatever_room_the_guard_has():
    small, large = SampleGuard(channels=6), SampleGuard()
    small(observations())
    large.load_state_dict(small.state_dict())
    small.load_state_dict(large.state_dict())
    for _ in range(20):
        x = observations()
        x[0] = math.nan
        assert torch.equal(small(x), large(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripting_names_what_works(model):
    with pytest.raises(UserError, match=r"torch\.export\.export"):
        torch.jit.script(model)


def test_guard_built_on_the_meta_device_can_be_loaded_or_started_afresh(model):
    with torch.device("meta"):
        loaded, fresh = SampleGuard(), SampleGuard(channels=2)
    loaded.load_state_dict(model[0].state_dict(), assign=True)
    fresh.to_empty(device="cpu").reset_parameters()
    x = spoiled()
    assert torch.equal(loaded.eval()(x), model[0](x))
    assert torch.equal(fresh(x), SampleGuard()(x))
    assert trimnorm.status(loaded).guards == trimnorm.status(fresh).guards


def _train_on_a_rank(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = DistributedDataParallel(network())
    for _ in range(4):
        model(spoiled() if rank else torch.randn(32, 2, 10)).pow(3).sum().backward()
    caught = trimnorm.status(model).guards[0].flagged
    torch.manual_seed(2)
    with torch.no_grad():
        torch.save(
            (caught, model.eval()(spoiled()), model.module[1].weight.grad), folder / str(rank)
        )
    dist.destroy_process_group()


def test_ranks_agree_under_ddp_and_each_counts_its_own(tmp_path):
    torch.multiprocessing.spawn(_train_on_a_rank, (tmp_path,), nprocs=2)
    (clean, first, gradient), (dirty, second, _) = (torch.load(tmp_path / r) for r in "01")
    assert (clean, dirty) == (0, 8)
    assert torch.equal(first, second)
    assert gradient.isfinite().all()
