"""The benchmark of `compress` measures the right things. How fast they are is not tested."""

import math
from dataclasses import replace
from functools import partial

import torch
from torchvision import models

from trimnorm.bench import compression
from trimnorm.bench.records import Setup
from trimnorm.bench.unet import UNet


def test_each_way_is_measured_against_the_stock_model():
    network = replace(compression.UNET, build=partial(UNet, widths=(8, 16)), sample=(1, 32, 32))
    network = replace(network, channels_last=True)
    ways = "checkpointing", "8 bits", "4 bits", "fused, 8 bits"
    table = compression.compare(network, ways, Setup(torch.device("cpu"), 2, 8), timed=True)
    assert table.title == "compress: U-Net with batch norm, 4×1×32×32, channels-last"
    assert all(row.ratios["stock"].median > 0 for row in table.rows)
    checkpointing, eight, four, fused = (row.figures for row in table.rows)
    assert checkpointing["error %"] == 0 < eight["error %"] < min(2, four["error %"])
    assert 0 < fused["error %"] < 2
    assert math.isnan(checkpointing["kept"])
    assert four["kept"] < eight["kept"] < eight["peak"] < 1
    assert four["with gradients"] < 1
    assert checkpointing["peak"] < 1


def test_only_the_second_peak_counts_the_weights_gradients():
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(8)))
    step = compression._Step(layers, 0, torch.randn(1, 64), torch.tensor([0]), autocast=False)
    one = layers[0].weight.nbytes
    assert step.peak(new_gradients=False) < 2 * one < 8 * one <= step.peak(new_gradients=True)


def test_checkpointed_resnet_is_the_same_function_with_its_weights_in_order():
    stock, x = models.ResNet(models.resnet.Bottleneck, [1] * 4), torch.randn(2, 3, 32, 32)
    checkpointed = compression._checkpointed(stock)
    assert torch.equal(checkpointed(x), stock(x))
    assert all(map(torch.equal, checkpointed.parameters(), stock.parameters()))
