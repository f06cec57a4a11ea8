"""Train small networks through faults in the targets, the loss and the inputs.

    python scripts/step_guard_findings.py          # writes results/findings/step-guard.csv
    python scripts/step_guard_findings.py table    # prints its means as Markdown

Every remedy sees the same batches. "removed" knows which rows are bad, and leaves them out.
"""

import csv
import gzip
import io
import itertools
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

import trimnorm
from trimnorm.common.files import write_file

RESULTS = Path(__file__).parents[1] / "results" / "findings" / "step-guard.csv"
STEPS, BATCH, SEEDS = 400, 64, range(3)
FAULTS = [
    "none",
    "1% NaN targets",
    "2% of targets −9999",
    "30 batches of wild targets",
    "one loss × 10⁶",
    "30 late batches of inputs × 255",
    "sound targets with a heavy tail",
]
REMEDIES = ["nothing", "clip at 1", "StepGuard", "removed"]
SGD_RATES = {"MLP": 0.02, "CNN": 0.05, "transformer": 0.02}


def fashion():
    """Fashion-MNIST at 14 × 14 pixels with one-hot targets, so that a target can be wild."""
    folder = Path(trimnorm.__file__).parent / "datasets" / "fashion_mnist_small"

    def read(name, header):
        content = gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

    images = torch.cat([read(f"{split}-images-idx3", 16) for split in ("train", "t10k")])
    labels = torch.cat([read(f"{split}-labels-idx1", 8) for split in ("train", "t10k")])
    return nn.functional.avg_pool2d(images.view(-1, 1, 28, 28) / 255, 2), torch.eye(10)[
        labels.long()
    ]


def synthetic(network, heavy_tail):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(6000, 4, 4, generator=generator)
    y = x[:, 0, 0] + torch.sin(2 * x[:, 1, 1]) / 2 + x[:, 2, 2].abs() - x[:, 3].mean(1)
    noise = torch.randn(6000, generator=generator)
    y = (0.8 * y + 0.6 * noise).exp() / 6 if heavy_tail else y + 0.1 * noise
    return x.flatten(1) if network == "MLP" else x, y[:, None]


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Linear(4, 16), nn.Parameter(torch.randn(4, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
        self.head = nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.layer(self.embed(x) + self.position).mean(1))


def build(network):
    if network == "MLP":
        layers = nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
        return nn.Sequential(*layers)
    if network == "CNN":
        first = nn.Conv2d(1, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()
        second = nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()
        return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(256, 10))
    return Transformer()


def batches(x, y, fault, seed):
    """Yield inputs, targets, which rows are bad, and a factor on the loss."""
    generator = torch.Generator().manual_seed(seed)
    lot = torch.rand(len(x), generator=generator)
    for step in range(STEPS):
        rows = torch.randint(len(x), (BATCH,), generator=generator)
        inputs, targets, bad, factor = x[rows], y[rows], torch.zeros(BATCH, dtype=torch.bool), 1
        if fault == FAULTS[1]:
            bad = lot[rows] < 0.01
            targets[bad] = torch.nan
        elif fault == FAULTS[2]:
            bad = lot[rows] < 0.02
            targets[bad] = -9999
        elif fault == FAULTS[3] and 200 <= step < 230:
            bad, targets = ~bad, 1000 * torch.randn(targets.shape, generator=generator)
        elif fault == FAULTS[4] and step == 200:
            bad, factor = ~bad, 1e6
        elif fault == FAULTS[5] and STEPS - 35 <= step < STEPS - 5:
            bad, inputs = ~bad, inputs * 255
        yield inputs, targets, bad, factor


def trial(network, optimizer_name, fault, remedy, seed, x, y):
    torch.manual_seed(seed)
    model = build(network)
    if optimizer_name == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), SGD_RATES[network], momentum=0.9)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    steps = trimnorm.StepGuard(model, optimizer) if remedy == "StepGuard" else None
    for inputs, targets, bad, factor in batches(x[:5000], y[:5000], fault, seed):
        optimizer.zero_grad()
        keep = ~bad if remedy == "removed" else torch.ones_like(bad)
        if keep.any():
            pair = model(inputs[keep]), targets[keep]
            (factor * nn.functional.mse_loss(*(steps.sound(*pair) if steps else pair))).backward()
            if remedy == "clip at 1":
                nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        outputs, targets = model.eval()(x[5000:]), y[5000:]
    if network == "CNN" and outputs.isfinite().all():
        score = (outputs.argmax(1) == targets.argmax(1)).float().mean()
    else:
        score = 1 - (outputs - targets).square().mean() / targets.var(correction=0)
    counts = (steps.clipped, steps.skipped, steps.dropped_rows) if steps else ("", "", "")
    return f"{100 * score.item():.6g}", *counts


def run():
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "StepGuard skipped")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = "network optimizer fault remedy seed score clipped skipped dropped_rows"
    writer.writerow(columns.split())
    for network, fault in itertools.product(SGD_RATES, FAULTS):
        if network == "CNN" and fault == FAULTS[6]:
            continue
        x, y = fashion() if network == "CNN" else synthetic(network, fault == FAULTS[6])
        for optimizer, remedy, seed in itertools.product(["SGD", "Adam"], REMEDIES, SEEDS):
            setting = network, optimizer, fault, remedy, seed
            writer.writerow([*setting, *trial(*setting, x, y)])
        write_file(RESULTS, text.getvalue())


def print_table():
    scores = defaultdict(list)
    with RESULTS.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            key = row["network"], row["fault"], row["remedy"], row["optimizer"]
            scores[key].append(float(row["score"]))

    def cell(*key):
        means = [fmean(scores[*key, optimizer]) for optimizer in ("SGD", "Adam")]
        return "; ".join(f"{mean:.1f}" if mean > -10 else "ruined" for mean in means)

    for network, fault in dict.fromkeys(key[:2] for key in list(scores)):
        cells = [cell(network, fault, remedy) for remedy in REMEDIES]
        print("|", " | ".join([network, fault, *cells]), "|")


if __name__ == "__main__":
    print_table() if sys.argv[1:] == ["table"] else run()
