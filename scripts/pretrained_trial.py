"""The figures of docs/evidence/papers.md: timm's ResNets before and after conversion.

    python scripts/pretrained_trial.py outputs IMAGENET_FOLDER
    python scripts/pretrained_trial.py finetune IMAGENETTE_FOLDER

Images lie in folders named by WordNet id; Imagenette's under train/ and val/.
"""

import argparse
import copy
import functools
import warnings
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from timm.data import ImageNetInfo
from torchvision.datasets import ImageFolder

import trimnorm
from trimnorm import calibrate, revert

convert = functools.partial(trimnorm.convert, variance_floor=0)  # the paper has no floor

BATCH = 32


def load(folder, size):
    """Centre crops in a fixed random order, their labels, and each label's ImageNet index."""
    images = ImageFolder(folder, timm.data.create_transform(size, interpolation="bicubic"))
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    inputs, labels = zip(*(images[index] for index in order), strict=True)
    names = ImageNetInfo().label_names()
    indices = torch.tensor([names.index(name) for name in images.classes])
    return torch.stack(inputs), torch.tensor(labels), indices


@torch.no_grad()
def logits(model, inputs, *, train=False):
    model = copy.deepcopy(model).train(train)
    return torch.cat([model(batch) for batch in inputs.split(BATCH)])


def top1(outputs, labels):
    return f"{100 * (outputs.argmax(1) == labels).float().mean():.1f}"


def outputs(folder):
    inputs, labels, indices = load(folder, 160)
    seen, held_out, labels = inputs[:128], inputs[128:], indices[labels[128:]]
    steps = {
        "stock": lambda model: model,
        "converted": convert,
        "calibrated": lambda model: calibrate(model, seen.split(BATCH)),
        "reverted": revert,
    }
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k"):
        model, stock = timm.create_model(name, pretrained=True), None
        for step, apply in steps.items():
            found = logits(apply(model), held_out)
            stock = found if stock is None else stock
            line = f"{name} {step}: eval top-1 {top1(found, labels)}"
            line += f", largest logit change {(found - stock).abs().max():.1e}"
            if step != "reverted":
                line += f", train-mode top-1 {top1(logits(model, held_out, train=True), labels)}"
            print(line, flush=True)


def finetune(folder):
    inputs, labels, indices = load(folder / "train", 128)
    val_inputs, val_labels, _ = load(folder / "val", 128)
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True)
    head = {key: value[indices] for key, value in pretrained.fc.state_dict().items()}
    pretrained.reset_classifier(len(indices))
    pretrained.fc.load_state_dict(head)
    print(f"before: {top1(logits(pretrained, val_inputs), val_labels)}", flush=True)

    arms = {"stock": pretrained, "converted": convert(copy.deepcopy(pretrained))}
    for arm, threshold in {"calibrated": 4.0, "calibrated without filtering": None}.items():
        model = convert(copy.deepcopy(pretrained), threshold=threshold)
        arms[arm] = calibrate(model, inputs[:256].split(BATCH))
    for seed in range(3):
        for arm, start in arms.items():
            model = copy.deepcopy(start)
            train(model, inputs, labels, seed)
            print(f"seed {seed} {arm}: {top1(logits(model, val_inputs), val_labels)}", flush=True)


def train(model, inputs, labels, seed, epochs=2):
    torch.manual_seed(seed)
    steps = len(inputs) // BATCH
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)
    for _ in range(epochs):
        for chosen in torch.randperm(len(inputs)).split(BATCH)[:steps]:
            batch = inputs[chosen]
            batch = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, batch.flip(3), batch)
            optimizer.zero_grad()
            F.cross_entropy(model(batch), labels[chosen]).backward()
            optimizer.step()
            schedule.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("trial", choices=["outputs", "finetune"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "the model is trained")
    {"outputs": outputs, "finetune": finetune}[arguments.trial](arguments.folder)
