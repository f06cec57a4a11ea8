"""The classes that a model picks, and the right ones as far as the labels tell them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trimnorm.common.state import in_mode
from trimnorm.datasets.examples import Examples
from trimnorm.models import zoo
from trimnorm.models.subject import Subject

_IMAGENET_CLASSES = 1000


class Predictions(NamedTuple):
    chosen: list[int]  # −1 where the scores are not finite
    labels: list[Any]
    classes: int


def predict(subject: Subject, examples: Examples, doing: str) -> Predictions | None:
    """None unless the model is a classifier, by its outputs and the labels."""
    chosen: list[int] = []
    labels: list[Any] = []
    with in_mode(subject.model, train=False), torch.no_grad():
        for batch in subject.batches(examples, doing):
            output = subject.forward(subject.model, batch)
            scores = getattr(output, "logits", output)
            given = [None] * len(batch.ids) if batch.labels is None else batch.labels
            given = given.tolist() if isinstance(given, Tensor) else given
            if not isinstance(scores, Tensor) or scores.dim() != 2 or scores.shape[1] < 2:
                return None
            if not all(isinstance(label, int | str | None) for label in given):
                return None
            chosen += scores.argmax(1).masked_fill(scores.isnan().any(1), -1).tolist()
            labels += given[: len(scores)]
    return Predictions(chosen, labels, scores.shape[1])


def agreement(chosen: Sequence[int], other: Sequence[int]) -> float:
    return sum(a == b >= 0 for a, b in zip(chosen, other, strict=True)) / len(chosen)


def true_classes(wide: Predictions, names: Sequence[str]) -> tuple[list[int] | None, str]:
    """Each input's right class, and a sentence on how the labels were read, or why they were not.

    Folders 0 to 10 can be read in two ways; the one that suits the unrounded model is meant.
    """
    if None in wide.labels:
        return None, "No top-1: the inputs have no labels."
    numbers = range(wide.classes)
    readings: dict[str, Sequence[Any]] = {
        "": numbers,
        "Folders' names were read as class numbers.": list(map(str, numbers)),
    }
    if len(names) == wide.classes:
        readings["Classes were numbered in the folders' sorted order."] = names
    if names and wide.classes == _IMAGENET_CLASSES and zoo.has_timm():
        imagenet = zoo.import_timm().data.ImageNetInfo().label_names()
        readings["Folders' names were read as ImageNet's WordNet ids."] = imagenet
    found = {}
    for note, classes in readings.items():
        number_of = {name: number for number, name in enumerate(classes)}
        if set(wide.labels) <= number_of.keys():
            found[note] = [number_of[label] for label in wide.labels]
    if not found:
        return None, (
            f"No top-1: the labels do not tell which of the {wide.classes:,} outputs is right. "
            "Give a folder for each class, or name folders by class number."
        )
    note = max(found, key=lambda note: agreement(wide.chosen, found[note]))
    return found[note], note
