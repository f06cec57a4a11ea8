"""Inputs to look at, from whatever a user's function returns: samples, batches or an array."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from trimnorm._torch import tree_leaves, tree_map_only
from trimnorm.common.state import seed_generators
from trimnorm.common.user_code import UserFunction
from trimnorm.datasets.batches import sample_name, unwrapped
from trimnorm.datasets.examples import Examples, Feed, Named, from_array, stacked_pictures
from trimnorm.errors import UserError


def from_function(function: UserFunction) -> Examples:
    def call() -> Any:
        seed_generators(0)  # as a study does, so a random split is the study's
        return function.call({})

    made = call()
    if isinstance(made, tuple | list) and len(made) == 2 and all(map(_is_data_set, made)):
        train, val = (_from_object(lambda at=at: call()[at], made[at], function) for at in (0, 1))
        return train._replace(held_out=val)
    return _from_object(call, made, function)


def _is_data_set(made: Any) -> bool:
    if isinstance(made, tuple | list):  # of samples, and not itself a sample or a batch
        return bool(made) and isinstance(made[0], tuple | list)
    plain = isinstance(made, Tensor | np.ndarray | Mapping | str)
    return not plain and (hasattr(made, "__getitem__") or isinstance(made, Iterable))


def _from_object(again: Callable[..., Any], made: Any, function: UserFunction) -> Examples:
    if isinstance(made, Tensor):
        made = (made.float() if made.is_floating_point() else made).numpy(force=True)
    if isinstance(made, np.ndarray):
        return from_array(made, function.setting)
    listed = isinstance(made, tuple | list) and len(made) > 0
    if not (listed or _is_data_set(made)) or (listed and _are_columns(made)):
        raise UserError(
            f"{function.setting} returned a {type(made).__name__} that is no data set; return a "
            "Dataset, such as TensorDataset(x, y), two of them, a DataLoader, batches, or an array"
        )
    if isinstance(made, IterableDataset):
        return Examples(lambda feed: _named(DataLoader(again(), feed.batch_size), feed), None)
    if not hasattr(made, "__getitem__") or (listed and _is_batch(made[0])):
        return Examples(lambda feed: _named(again(), feed), None)
    return Examples(partial(_sample_batches, made), len(made))


def _are_columns(items: Sequence[Any]) -> bool:
    """As in `return x, y`. Batches differ in their first dimension at most."""
    arrays = all(isinstance(item, Tensor | np.ndarray) for item in items)
    return arrays and len({item.ndim for item in items}) > 1


def _is_batch(item: Any) -> bool:
    """A sample is a vector, or has a label that is one number or not as long as its input."""
    parts = item[:2] if isinstance(item, tuple | list) else [item]
    shapes = [getattr(part, "shape", ()) for part in tree_leaves(list(map(_plain, parts)))]
    return len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 1


def _plain(part: Any) -> Any:
    return dict(part) if isinstance(part, Mapping) else part


def _parts(item: Any) -> list[Any]:
    """(input, label, id), with None for what is missing."""
    first, *rest = item if isinstance(item, tuple | list) else [item]
    if isinstance(first, Mapping) and not rest:
        rest = [first.get("labels")]
    return [_plain(first), *rest, None, None][:3]


def _named(batches: Iterable[Any], feed: Feed) -> Iterator[Named]:
    seen = 0
    for batch in batches:
        inputs, labels, own = tree_map_only(np.ndarray, _as_tensor, _parts(batch))
        size = _size(inputs, labels)
        if feed.limit is not None and size > feed.limit - seen:
            inputs, labels = (_first(feed.limit - seen, size, each) for each in (inputs, labels))
            size = feed.limit - seen
        ids = [sample_name(seen + row, None if own is None else own[row]) for row in range(size)]
        yield Named(inputs, labels, ids)
        if (seen := seen + size) == feed.limit:
            return


def _size(inputs: Any, labels: Any) -> int:
    """A list holds samples, as a detector's does, or else several tensors with a row for each."""
    rows = next((len(x) for x in tree_leaves(inputs) if getattr(x, "ndim", 0)), 0)
    if not isinstance(inputs, tuple | list):
        return rows
    labelled = isinstance(labels, tuple | list) or getattr(labels, "ndim", 0) > 0
    return rows if labelled and len(labels) == rows else len(inputs)


def _first(count: int, size: int, part: Any) -> Any:
    """Of a part of a batch of `size` samples."""
    if isinstance(part, tuple | list) and len(part) == size:
        return part[:count]
    return tree_map_only(Tensor, lambda x: x[:count] if x.ndim else x, part)


def _as_tensor(array: np.ndarray) -> Any:
    return torch.tensor(array) if array.dtype.kind in "biuf" else array


def _sample_batches(dataset: Any, feed: Feed) -> Iterator[Named]:
    seed_generators(0)  # for a Dataset that augments
    for rows in feed.plan(len(dataset)):
        inputs, labels, own = zip(*(_parts(dataset[row]) for row in rows), strict=True)
        ids = list(map(sample_name, rows, own))
        try:
            pictures = isinstance(inputs[0], Image.Image)
            x = stacked_pictures(inputs, ids, feed) if pictures else default_collate(list(inputs))
        except (RuntimeError, TypeError) as error:
            raise UserError(
                f"the samples do not stack into a batch ({error}); make them tensors of one "
                "shape, or return a DataLoader with a collate_fn"
            ) from error
        yield Named(x, list(map(unwrapped, labels)), ids)
