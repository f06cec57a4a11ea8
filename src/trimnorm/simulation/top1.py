"""The classes that a model picks, and the right ones as far as the labels tell them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from trimnorm.common.batches import Batch, evaluating
from trimnorm.datasets.examples import Examples
from trimnorm.errors import UserError
from trimnorm.models import zoo
from trimnorm.models.subject import Subject

_IMAGENET_CLASSES = 1000


class Predictions(NamedTuple):
    """The class that was picked for each input, its label, and how many classes there are."""

    chosen: list[int]  # −1 where the scores are not finite
    labels: list[int | str | None]
    classes: int


def predict(
    subject: Subject, examples: Examples, runs: Sequence[Callable[[Batch], object]]
) -> list[Predictions] | None:
    """Run the data in each way. Return None unless outputs and labels are a classifier's.

    The data is read once, since a loader may shuffle or augment it anew each time.
    """
    chosen: list[list[int]] = [[] for _ in runs]
    labels: list[int | str | None] = []
    with evaluating(subject.model):
        for batch in subject.batches(examples, "Comparing"):
            size = len(batch.ids)
            targets: Any = [None] * size if batch.targets is None else batch.targets
            given = [x.item() if getattr(x, "shape", None) in ((), (1,)) else x for x in targets]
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


def agreement(chosen: Sequence[int], other: Sequence[int]) -> float:
    """The share of inputs for which both picked the same class."""
    return sum(a == b >= 0 for a, b in zip(chosen, other, strict=True)) / len(chosen)


def true_classes(unrounded: Predictions, names: Sequence[str]) -> tuple[list[int] | None, str]:
    """Each input's right class, and a sentence on how the labels were read, or why they were not.

    Folders 0 to 10 can be read in two ways; the one that suits the unrounded model is meant.
    """
    if None in unrounded.labels:
        return None, "No top-1: the inputs have no labels."
    numbers = range(unrounded.classes)
    readings: dict[str, Sequence[object]] = {
        "": numbers,
        "Folders' names were read as class numbers.": list(map(str, numbers)),
    }
    if len(names) == unrounded.classes:
        readings["Classes were numbered in the folders' sorted order."] = names
    if names and unrounded.classes == _IMAGENET_CLASSES and zoo.has_timm():
        imagenet = zoo.import_timm().data.ImageNetInfo().label_names()
        readings["Folders' names were read as ImageNet's WordNet ids."] = imagenet
    found = {}
    for note, classes in readings.items():
        number_of = {name: number for number, name in enumerate(classes)}
        if set(unrounded.labels) <= number_of.keys():
            found[note] = [number_of[label] for label in unrounded.labels]
    if not found:
        return None, (
            f"No top-1: the labels do not tell which of the {unrounded.classes:,} outputs is "
            "right. Give a folder for each class, or name folders by class number."
        )
    note = max(found, key=lambda note: agreement(unrounded.chosen, found[note]))
    return found[note], note
