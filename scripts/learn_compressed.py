"""Train four tasks stock, in 8 bits and in 4, with paired seeds, and compare what they learn.

    python scripts/learn_compressed.py --fashion-mnist FOLDER --cifar FOLDER --imagenette FOLDER

The first folder holds Fashion-MNIST's four IDX files. The others hold pictures, in train/ and in
test/ or val/, with a folder for each class. Each run adds a row to the results, and runs that are
there already are skipped, so without the folders this only prints the comparison.
"""

import argparse
import contextlib
import csv
import functools
import gzip
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.stats
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.models.resnet import BasicBlock
from torchvision.transforms import CenterCrop, Compose, Resize, ToTensor

import trimnorm
from trimnorm.bench.unet import UNet

RESULTS = Path(__file__).parents[1] / "results" / "compression" / "learning.csv"
Data = tuple[Tensor, Tensor]


@functools.cache
def fashion(folder: Path, split: str) -> Data:
    def read(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    prefix = "train" if split == "train" else "t10k"
    return read("images-idx3", 16).view(-1, 1, 28, 28) / 255, read("labels-idx1", 8).long()


@functools.cache
def scenes(folder: Path, split: str) -> Data:
    """Two articles on noise. A pixel is background, a garment, trousers, a shoe or a bag."""
    images, labels = fashion(folder, split)
    kinds = torch.tensor([1, 2, 1, 1, 1, 3, 1, 3, 4, 3])[labels]
    count, random = 4000 if split == "train" else 1000, torch.Generator().manual_seed(0)
    canvas = 0.4 * torch.rand(count, 1, 40, 40, generator=random)
    masks = torch.zeros(count, 40, 40, dtype=torch.int64)
    for i, (top, left) in enumerate(torch.randint(13, (2 * count, 2), generator=random).tolist()):
        place, covered = (
            (i // 2, ..., slice(top, top + 28), slice(left, left + 28)),
            images[i] > 0.1,
        )
        canvas[place] = images[i].where(covered, canvas[place])
        masks[place].masked_fill_(covered[0], kinds[i])
    return canvas, masks


@functools.cache
def pictures(folder: Path, split: str, size: int) -> Data:
    """A fixed sample of at most 2,000 training or 500 test pictures."""
    if split == "test" and not (folder / split).exists():
        split = "val"
    found = ImageFolder(folder / split, Compose([Resize(size), CenterCrop(size), ToTensor()]))
    order = torch.randperm(len(found), generator=torch.Generator().manual_seed(0))
    chosen = order[: 2000 if split == "train" else 500].tolist()
    images, labels = zip(*(found[i] for i in chosen), strict=True)
    return (torch.stack(images) - 0.45) / 0.225, torch.tensor(labels)


def resnet8() -> nn.Module:
    layers = [nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
    layers.append(BasicBlock(8, 8))
    for width in 16, 32:
        shortcut = nn.Conv2d(width // 2, width, 1, 2, bias=False), nn.BatchNorm2d(width)
        layers.append(BasicBlock(width // 2, width, 2, nn.Sequential(*shortcut)))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


class Dino(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.body, self.fc = AutoModel.from_pretrained("facebook/dinov2-small"), nn.Linear(384, 10)
        nn.init.zeros_(self.fc.weight)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(self.body(images).last_hidden_state.mean(1))


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    folder: str  # the option that names its data
    data: Callable[[Path, str], Data]
    steps: int
    batch: int
    lr: float
    head_lr: float | None = None  # for a pretrained model's new last layer


TASKS = {
    "resnet8": Task(resnet8, "fashion_mnist", fashion, 300, 64, 1e-2),
    "unet": Task(
        lambda: UNet(widths=(8, 16, 32), classes=5), "fashion_mnist", scenes, 250, 16, 1e-2
    ),
    "pretrained-resnet18": Task(
        lambda: timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10),
        *("imagenette", functools.partial(pictures, size=96), 24, 20, 2e-4, 1e-2),
    ),
    "pretrained-dinov2": Task(
        Dino, "cifar", functools.partial(pictures, size=56), 20, 16, 2e-5, 3e-3
    ),
    "resnet8-fused": Task(
        lambda: trimnorm.convert(resnet8(), fuse=True), "fashion_mnist", fashion, 300, 64, 1e-2
    ),
}


def train(task: Task, folder: Path, seed: int, bits: int) -> dict[str, float]:
    """Return the test score and loss, and the share of the saved bytes that was kept."""
    images, labels = task.data(folder, "train")
    torch.manual_seed(seed)
    model = task.model().train()
    head = [each for name, each in model.named_parameters() if name.startswith("fc.")]
    body = [each for name, each in model.named_parameters() if not name.startswith("fc.")]
    optimizer = torch.optim.AdamW([{"params": body}, {"params": head}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [task.lr, task.head_lr or task.lr], task.steps, cycle_momentum=False
    )
    with trimnorm.compress(model, bits) if bits else contextlib.nullcontext() as saved:
        for rows in torch.randperm(len(images))[: task.steps * task.batch].split(task.batch):
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()

    images, labels = task.data(folder, "test")
    with torch.no_grad():
        logits = torch.cat([model.eval()(part) for part in images.split(100)])
    guesses = logits.argmax(1)
    if labels.dim() == 1:
        score = (guesses == labels).float().mean()
    else:  # mean intersection over union
        pairs = [(guesses == kind, labels == kind) for kind in range(logits.shape[1])]
        score = torch.stack([(a & b).sum() / (a | b).sum() for a, b in pairs]).mean()
    return {
        "score": round(100 * score.item(), 3),
        "loss": round(F.cross_entropy(logits, labels).item(), 5),
        "kept": round(saved.after / saved.before, 3) if saved else 1.0,
    }


def compare(rows: list[dict[str, str]]) -> None:
    """Print each difference from stock, paired by seed, with its 95% interval."""
    runs = {(row["task"], int(row["bits"]), int(row["seed"])): row for row in rows}
    for name, bits, key in itertools.product(TASKS, (8, 4), ("score", "loss")):
        seeds = [seed for task, width, seed in runs if (task, width) == (name, bits)]
        if len(seeds) > 1:
            stock, ours = (
                np.array([float(runs[name, width, seed][key]) for seed in seeds])
                for width in (0, bits)
            )
            margin = scipy.stats.sem(ours - stock) * scipy.stats.t.ppf(0.975, len(seeds) - 1)
            print(
                f"{name:20} {bits} bits, {len(seeds)} seeds, kept {runs[name, bits, 0]['kept']:5}  "
                f"{key:5} {stock.mean():7.3f} (sd {stock.std(ddof=1):.3f})  "
                f"{(ours - stock).mean():+.3f} ± {margin:.3f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fashion-mnist", type=Path)
    parser.add_argument("--cifar", type=Path)
    parser.add_argument("--imagenette", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    torch.set_num_threads(1)  # sums then have one order on any machine
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a+", newline="", encoding="utf-8", buffering=1) as file:
        writer = csv.DictWriter(
            file, ["task", "bits", "seed", "score", "loss", "kept"], lineterminator="\n"
        )
        if not file.tell():
            writer.writeheader()
        file.seek(0)
        done = {(row["task"], int(row["bits"]), int(row["seed"])) for row in csv.DictReader(file)}
        for seed, name, bits in itertools.product(range(options.seeds), options.tasks, (0, 8, 4)):
            folder = getattr(options, TASKS[name].folder)
            if folder and (name, bits, seed) not in done:
                found = train(TASKS[name], folder, seed, bits)
                writer.writerow({"task": name, "bits": bits, "seed": seed, **found})
        file.seek(0)
        compare(list(csv.DictReader(file)))


if __name__ == "__main__":
    main()
