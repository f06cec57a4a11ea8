"""A training step under `compress`, beside the stock model's and activation checkpointing's.

Peaks are the allocator's, with temporaries, over the stock model's. "Peak" counts what grows with
the batch: the weights and their gradients are allocated before. "With gradients" also counts the
weights' gradients, which a step allocates anew after `zero_grad()`. "Kept" is the share of the
saved bytes that remains. The error is the whole gradient's, relative to the same model's outside
the block.
"""

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torchvision import models
from torchvision.models.efficientnet import MBConv
from torchvision.models.resnet import Bottleneck
from torchvision.models.vision_transformer import EncoderBlock

from trimnorm.bench import timing
from trimnorm.bench.records import Row, Setup, Table
from trimnorm.bench.unet import Level, UNet
from trimnorm.common.memory import peak_bytes
from trimnorm.compression import MemoryReport, compress
from trimnorm.surgery import convert

STOCK, CHECKPOINTING = "stock", "checkpointing"
_PLAIN = CHECKPOINTING, "8 bits", "4 bits"
_FUSED = "fused, 8 bits", "fused, 4 bits"
_BLOCKS = Bottleneck, MBConv, EncoderBlock, Level


@dataclass(frozen=True)
class Network:
    """A model with random weights, and the random batch that it trains on."""

    name: str
    build: Callable[[], nn.Module]
    sample: tuple[int, ...]  # the shape of one input
    classes: int = 1000
    batch_divisor: int = 1
    channels_last: bool = False
    autocast: bool = False

    def input_shape(self, setup: Setup) -> tuple[int, ...]:
        return max(1, setup.batch // self.batch_divisor), *self.sample

    def title(self, setup: Setup) -> str:
        shape = "×".join(map(str, self.input_shape(setup)))
        notes = ["channels-last"] * self.channels_last + ["bfloat16 autocast"] * self.autocast
        return ", ".join([f"compress: {self.name}", shape, *notes])


def _vit_s16() -> nn.Module:
    model = models.VisionTransformer(224, 16, 12, 6, 384, 1536)
    model.heads.head.reset_parameters()  # it starts at zero, and so would all other gradients
    return model


RESNET = Network("ResNet-50", models.resnet50, (3, 224, 224))
UNET = Network("U-Net with batch norm", UNet, (1, 128, 128), classes=2, batch_divisor=2)
EFFICIENTNET = Network("EfficientNet-B0", models.efficientnet_b0, (3, 224, 224))
GROUP_UNET = replace(
    UNET, name="U-Net with group norm", build=partial(UNet, partial(nn.GroupNorm, 8))
)
VOLUME_UNET = Network(
    "3-D U-Net with instance norm",
    partial(UNet, partial(nn.InstanceNorm3d, affine=True), (16, 32, 64, 128), dims=3),
    (1, 48, 48, 48),
    classes=2,
    batch_divisor=8,
)
VIT = Network("ViT-S/16", _vit_s16, (3, 224, 224))


def steps(setup: Setup) -> Iterator[Table]:
    """Time, peak memory and error for a ResNet-50 in both layouts, and for a U-Net."""
    yield compare(RESNET, (*_PLAIN, *_FUSED), setup, timed=True)
    yield compare(replace(RESNET, channels_last=True), _FUSED, setup, timed=True)
    yield compare(UNET, _PLAIN, setup, timed=True)


def other_models(setup: Setup) -> Iterator[Table]:
    """Peak memory and error for the other networks, and for all under autocast."""
    for network in EFFICIENTNET, GROUP_UNET, VOLUME_UNET, VIT:
        yield compare(network, _PLAIN, setup, timed=False)
    networks = [RESNET, EFFICIENTNET, UNET, GROUP_UNET, VOLUME_UNET, VIT]
    if setup.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        # Without bfloat16 kernels, a step takes twenty times as long.
        networks = [
            replace(network, batch_divisor=8)
            if network is VIT
            else replace(network, sample=(network.sample[0], *(n // 2 for n in network.sample[1:])))
            for network in networks
        ]
    for network in networks:
        yield compare(replace(network, autocast=True), _PLAIN, setup, timed=False)


def compare(network: Network, ways: tuple[str, ...], setup: Setup, *, timed: bool) -> Table:
    """Measure each way to save memory. Times and peaks are over the stock model's."""
    torch.manual_seed(0)
    layout = torch.channels_last if network.channels_last else torch.preserve_format
    stock = network.build().to(setup.device, memory_format=layout)  # type: ignore[call-overload]
    x = torch.randn(network.input_shape(setup), device=setup.device).to(memory_format=layout)
    pixels = x.shape[2:] if isinstance(stock, UNet) else ()
    labels = torch.randint(network.classes, (len(x), *pixels), device=setup.device)
    fused = convert(copy.deepcopy(stock), fuse=True) if set(ways) & set(_FUSED) else stock

    step = partial(_Step, x=x, labels=labels, autocast=network.autocast)
    every_way: dict[str, _Step] = {
        STOCK: step(stock, 0),
        CHECKPOINTING: step(_checkpointed(stock), 0),
    }
    for bits in 8, 4:
        every_way |= {f"{bits} bits": step(stock, bits), f"fused, {bits} bits": step(fused, bits)}
    runs = {way: every_way[way] for way in (STOCK, *ways)}

    columns = {"peak": False} if network.autocast else {"peak": False, "with gradients": True}
    peaks, gradients = {}, {}
    for way, run in runs.items():
        peaks[way] = {name: run.peak(new_gradients=new) for name, new in columns.items()}
        gradients[way] = run.gradient()
    fused_gradient = gradients[STOCK]
    if fused is not stock:  # its filter makes it another function
        exact_step = step(fused, 0)
        exact_step()
        fused_gradient = exact_step.gradient()
    rows = []
    for way in ways:
        exact, report = fused_gradient if way in _FUSED else gradients[STOCK], runs[way].report
        figures = {name: peak / peaks[STOCK][name] for name, peak in peaks[way].items()}
        figures["kept"] = report.after / report.before if report else math.nan
        figures["error %"] = 100 * ((gradients[way] - exact).norm() / exact.norm()).item()
        rows.append(Row(way, None, figures=figures))
    if timed:
        times = timing.interleaved(dict(runs), setup)
        for row in rows:
            found = timing.row_of(row.case, {timing.OURS: times[row.case], STOCK: times[STOCK]})
            row.ms, row.ratios = found.ms, found.ratios
    return Table(network.title(setup), rows)


def _checkpointed(stock: nn.Module) -> nn.Module:
    """Return a copy that checkpoints each block, and its first layers as one more."""
    model = copy.deepcopy(stock)
    blocks = [each for each in model.modules() if isinstance(each, _BLOCKS)]
    if isinstance(model, models.ResNet):
        model.conv1 = nn.Sequential(model.conv1, model.bn1, model.relu, model.maxpool)
        model.bn1 = model.relu = model.maxpool = nn.Identity()
        blocks.append(model.conv1)
    elif isinstance(model, models.EfficientNet):
        blocks.append(model.features[0])
    for block in blocks:
        vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
    return model


@dataclass
class _Step:
    """Forward and backward. No optimizer runs, so every call sees the same weights."""

    model: nn.Module
    bits: int  # 0 for no compression
    x: Tensor
    labels: Tensor
    autocast: bool
    report: MemoryReport | None = None

    def __call__(self, *, new_gradients: bool = True) -> None:
        self.model.zero_grad(set_to_none=new_gradients)
        torch.manual_seed(1)  # for dropout
        block = compress(self.model, self.bits) if self.bits else contextlib.nullcontext()
        with block as self.report:
            with torch.autocast(self.x.device.type, torch.bfloat16, self.autocast):
                loss = F.cross_entropy(self.model(self.x), self.labels)
            loss.backward()

    def peak(self, *, new_gradients: bool) -> int:
        for each in self.model.parameters():
            each.grad = None if new_gradients else torch.zeros_like(each)
        return peak_bytes(partial(self, new_gradients=new_gradients), self.x.device)

    def gradient(self) -> Tensor:
        """Return that of the model's last step."""
        grads = [each.grad for each in self.model.parameters() if each.grad is not None]
        return torch.cat([grad.flatten() for grad in grads]).double()
