"""The block with other libraries' models and trainers, and with torch's own tools."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import trimnorm
from tests.compression.helpers import compared, error, images, small_cnn, step
from tests.processes import run_ranks


def moves(model, train, bits):
    """Return how far `train` moves the weights of a copy of the model, and the block's report."""
    trained = copy.deepcopy(model)
    torch.manual_seed(1)
    with trimnorm.compress(trained, bits) if bits else contextlib.nullcontext() as saved:
        train(trained)
    before, after = (nn.utils.parameters_to_vector(each.parameters()) for each in (model, trained))
    return (after - before).detach(), saved


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", "test_convnext", "test_nfnet", "test_vit"]
)
def test_timm(name):
    model = pytest.importorskip("timm").create_model(name, num_classes=4)
    found, kept = compared(model, torch.randn(2, 3, 160, 160))
    assert 0 < found < 0.02
    assert kept < 0.6


def test_detector():
    from torchvision.models.detection import RetinaNet, anchor_utils

    backbone = torchvision.models.mobilenet_v2().features[:4]
    backbone.out_channels, anchors = 24, anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    model = RetinaNet(backbone, 2, min_size=64, max_size=64, anchor_generator=anchors)
    targets = [{"boxes": torch.tensor([[8.0, 8, 26, 26]]), "labels": torch.tensor([1])}] * 2
    found, kept = compared(
        model, list(torch.rand(2, 3, 64, 64)), forward=lambda x: sum(model(x, targets).values())
    )
    assert 0 < found < 0.02
    assert kept < 0.35


@pytest.mark.parametrize(
    ("dtype", "fuse"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)]
)
def test_autocast(dtype, fuse):
    model = trimnorm.convert(small_cnn(), fuse=True) if fuse else small_cnn()
    found, kept = compared(model, images(), forward=torch.autocast("cpu", dtype)(model))
    assert 0 < found < 0.03
    assert kept < 0.5


def test_grad_scaler_skips_a_step_whose_saved_activation_overflowed():
    model, x = nn.Sequential(nn.Linear(1, 64), nn.Linear(64, 1)), torch.ones(128, 1)
    x[5], scaler = 1e6, torch.amp.GradScaler("cpu", init_scale=1)
    optimizer, before = torch.optim.SGD(model[1].parameters()), model[1].weight.clone()
    with trimnorm.compress(model), torch.autocast("cpu", torch.float16):
        scaler.scale(model(x).float().mean()).backward()
    scaler.step(optimizer)
    assert torch.equal(model[1].weight, before)


class Checkpointed(nn.Module):
    def __init__(self, layers, reentrant):
        super().__init__()
        self.parts = nn.ModuleList([layers[:4], layers[4:7], layers[7:]])
        self.checkpoint = partial(checkpoint, use_reentrant=reentrant)

    def forward(self, x):
        return self.parts[2](self.checkpoint(self.parts[1], self.parts[0](x)))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
def test_checkpointing_still_recomputes_and_the_rest_is_packed(reentrant, fuse):
    model, x, calls = Checkpointed(small_cnn(), reentrant), images(), []
    model = trimnorm.convert(model, fuse=True) if fuse else model
    model.parts[1][0].register_forward_pre_hook(lambda *_: calls.append(1))
    found, kept = compared(model, x)
    assert len(calls) == 4
    assert 0 < found < 0.02
    assert kept < 0.35
    with trimnorm.compress(model):
        loss = model(x).sum()
    loss.backward()  # it recomputes outside the block


def test_model_wholly_under_other_hooks_is_left_to_them_and_the_report_says_so():
    model, x = small_cnn(), images()
    found = step(model, x, 4, partial(checkpoint, model, use_reentrant=False))
    assert torch.equal(found.gradient, step(model, x).gradient)
    assert "checkpointing" in str(found.saved)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["before", "inside", "in place", "a part"])
def test_compiled_model_saves_memory_and_says_that_it_runs_eagerly(how):
    torch.compiler.reset()
    model, x = nn.Sequential(small_cnn()[:3], small_cnn()[4:]), images()
    expected, forward = step(model, x, 8), model
    if how in ("before", "inside"):
        forward = torch.compile(model, backend="aot_eager")
    else:
        (model if how == "in place" else model[1]).compile(backend="aot_eager")
    if how != "inside":
        forward(x)
    with pytest.warns(UserWarning, match="eagerly"):
        found = step(model, x, 8, forward)
    assert torch.equal(found.gradient, expected.gradient)
    assert found.saved.after == expected.saved.after


def test_inside_simulate():
    model, x = small_cnn().eval(), images()
    with trimnorm.simulate(model, [x]):
        assert 0 < compared(model, x)[0] < 0.02


def rank_of_ddp(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    torch.manual_seed(0)
    model, x = small_cnn(), images(16).chunk(2)[rank]
    parallel = nn.parallel.DistributedDataParallel(model)
    found = [step(model, x, 0, parallel), step(model, x, 8, parallel), step(parallel, x, 8)]
    torch.save([each.gradient for each in found], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_ddp(tmp_path):
    run_ranks(rank_of_ddp, 2, tmp_path)
    (stock, inner, outer), other_rank = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert 0 < error(inner, stock) < 0.02
    assert torch.equal(inner, outer)
    assert torch.equal(inner, other_rank[1])


@pytest.mark.slow
def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.body, self.head = small_cnn()[:7], small_cnn()[7:]

        def training_step(self, x):  # it never calls the module's own forward
            return self.head(self.body(x)).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    def train(module):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, barebones=True
        )
        trainer.fit(module, torch.utils.data.DataLoader(data, 8))

    module, data = Module(), images(32)
    (stock, _), (ours, saved) = moves(module, train, 0), moves(module, train, 8)
    assert 0 < error(ours, stock) < 0.02
    assert saved.after < 0.35 * saved.before


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "checkpointing"), [("Llama", False), ("GPT2", True)])
def test_hugging_face_trainer(kind, checkpointing, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{kind}Config")(
        vocab_size=50, hidden_size=64, intermediate_size=256, num_attention_heads=2
    )
    config.num_hidden_layers = 1
    model = transformers.AutoModelForCausalLM.from_config(config)
    rows = [
        {"input_ids": ids, "labels": ids, "unused": "text"} for ids in torch.randint(50, (16, 32))
    ]

    def train(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            gradient_checkpointing=checkpointing,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.01,
            use_cpu=True,
            report_to="none",
        )
        transformers.Trainer(model, arguments, train_dataset=rows).train()

    (stock, _), (ours, saved) = moves(model, train, 0), moves(model, train, 8)
    assert 0 < error(ours, stock) < 0.02
    assert saved.after < 0.7 * saved.before
