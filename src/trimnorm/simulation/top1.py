"""The classes that a model picks, and the right ones as far as the labels tell them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trimnorm.common.state import in_mode
from trimnorm.datasets.examples import Examples, Named
from trimnorm.errors import UserError
from trimnorm.models import zoo
from trimnorm.models.subject import Subject

_IMAGENET_CLASSES = 1000


class Predictions(NamedTuple):
    chosen: list[int]  # −1 where the scores are not finite
    labels: list[Any]
    classes: int


def predict(
    subject: Subject, examples: Examples, runs: Sequence[Callable[[Named], Any]]
) -> list[Predictions] | None:
    """Those of each way to run a batch. None unless outputs and labels are a classifier's.

    The data is read once, since a loader may shuffle or augment it anew each time.
    """
    chosen: list[list[int]] = [[] for _ in runs]
    labels: list[Any] = []
    with in_mode(subject.model, train=False), torch.no_grad():
        for batch in subject.batches(examples, "Comparing"):
            size = len(batch.ids)
            given = [None] * size if batch.labels is None else list(map(_label, batch.labels))
            if len(given) != size or not all(isinstance(x, int | str | None) for x in given):
                return None
            labels += given
            for run, picks in zip(runs, chosen, strict=True):
                output = run(batch)
                scores: Any = output.get("logits") if isinstance(output, Mapping) else output
                scores = getattr(scores, "logits", scores)
                shape = scores.shape if isinstance(scores, Tensor) else ()
                if len(shape) != 2 or shape[0] != size or shape[1] < 2:
                    return None
                picks += scores.argmax(1).masked_fill(scores.isnan().any(1), -1).tolist()
    if not labels:
        raise UserError(
            "--data gave no input to compare on; its function must return data that is not empty, "
            "and make a generator anew at each call"
        )
    return [Predictions(picks, labels, scores.shape[1]) for picks in chosen]


def _label(given: Any) -> Any:
    return given.item() if getattr(given, "shape", None) in ((), (1,)) else given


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
