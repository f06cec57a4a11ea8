"""The inputs for `trimnorm inspect`: image files, an array, a user's or a trial's data."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from trimnorm._torch import tree_leaves, tree_map_only
from trimnorm.common.batches import Batch, map_tensors, split_batch
from trimnorm.common.state import seed_generators
from trimnorm.common.user_code import UserFunction
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Plan, in_batches, sample_name
from trimnorm.datasets.deep_grey import measure_levels
from trimnorm.datasets.images import list_images, read_image
from trimnorm.datasets.loading import find_source
from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.datasets.transforms import Preprocess, Preprocessing
from trimnorm.datasets.user_data import UserData
from trimnorm.errors import UserError

_CPU = torch.device("cpu")


class Feed(NamedTuple):
    """How a model wants its inputs, and how many of them."""

    batch_size: int
    limit: int | None = None
    preprocess: Preprocess | None = None
    takes_integers: bool = False

    def plan(self, count: int) -> Plan:
        """Shuffle, since data often sorts by class. The cost follows the limit, not the count."""
        rows = np.random.default_rng(0).choice(
            count, min(count, self.limit or count), replace=False
        )
        return in_batches(rows, self.batch_size)


class Examples(NamedTuple):
    """Inputs, each with an id.

    Attributes:
        batches: gives the same batches at every call.
        size: the number of inputs, if it is known beforehand.
        classes: the targets, where those are names.
        held_out: a validation set.
        keywords: whether a dict of inputs is keyword arguments. A study passes it as one argument.
    """

    batches: Callable[[Feed], Iterator[Batch]]
    size: int | None
    classes: Sequence[str] = ()
    held_out: "Examples | None" = None
    keywords: bool = True


def from_path(path: Path) -> Examples:
    """Return the images in a folder, whose subfolders are classes, or the rows of a .npy file."""
    if not path.is_dir():
        try:
            array = np.lib.format.open_memmap(path, "r")
        except (OSError, ValueError, TokenError) as error:
            raise UserError(
                f"cannot read {path} as an array of numbers ({error}); "
                "give a .npy file that numpy.save wrote, a folder of images, or module:function"
            ) from error
        return _from_array(array, str(path))

    names = list_images(path)
    labels = [PurePosixPath(name).parent.name or "." for name in names]

    def batches(feed: Feed) -> Iterator[Batch]:
        # A trial's preprocessing has the scale that its model was trained at.
        levels = feed.preprocess.levels if isinstance(feed.preprocess, Preprocessing) else None
        chosen = (path / names[row] for rows in feed.plan(len(names)) for row in rows)
        levels = levels or measure_levels(chosen)

        def read(row: int) -> tuple[Image.Image, str, str]:
            return read_image(path / names[row], levels), labels[row], names[row]

        return _sample_batches(read, len(names), feed)

    return Examples(batches, len(names), sorted(set(labels)))


def from_trial(config: DataConfig, base: Path, seed: int) -> Examples:
    """Return a trial's own data without its augmentation, with the faults that `seed` plants."""
    source = find_source(config, base)
    if isinstance(source, UserData):
        source = replace(source, counts_classes=config.corrupt_kind == "wrong_label")
    else:
        source = find_source(replace(config, augment=False), base)
    data = source.load(_CPU).corrupted(config)

    def batches(feed: Feed, training: bool) -> Iterator[Batch]:
        plan = feed.plan(len(data.train if training else data.val))
        read = data.with_faults(plan, seed) if training else data.val.batches(plan, None)
        name_of = data.name_of if training else sample_name
        for rows, batch in zip(plan, read, strict=True):
            yield batch._replace(ids=list(map(name_of, rows.tolist())))

    val = Examples(partial(batches, training=False), len(data.val), keywords=False)
    return Examples(partial(batches, training=True), len(data.train), (), val, keywords=False)


def from_function(function: UserFunction) -> Examples:
    """Return what a user's function makes: one or two Datasets, batches, or an array."""

    def call() -> Any:
        seed_generators(0)  # as a study does, so that a random split is the study's
        return function.call({})

    made = call()
    if isinstance(made, tuple | list) and len(made) == 2 and all(map(_is_data_set, made)):
        train = _from_object(made[0], lambda: call()[0], function.setting)
        return train._replace(held_out=_from_object(made[1], lambda: call()[1], function.setting))
    return _from_object(made, call, function.setting)


def _is_data_set(made: object) -> bool:
    if isinstance(made, tuple | list):  # of samples, and not itself a sample or a batch
        return bool(made) and isinstance(made[0], tuple | list)
    plain = isinstance(made, Tensor | np.ndarray | Mapping | str)
    return not plain and (hasattr(made, "__getitem__") or isinstance(made, Iterable))


def _from_object(made: Any, make_again: Callable[[], Any], setting: str) -> Examples:
    if isinstance(made, Tensor):
        made = (made.float() if made.dtype == torch.bfloat16 else made).numpy(force=True)
    if isinstance(made, np.ndarray):
        return _from_array(made, setting)
    listed = isinstance(made, tuple | list) and len(made) > 0
    arrays = listed and all(isinstance(item, Tensor | np.ndarray) for item in made)
    columns = arrays and len({item.ndim for item in made}) > 1  # as in `return x, y`
    if columns or not (listed or _is_data_set(made)):
        raise UserError(
            f"{setting} returned a {type(made).__name__} that is no data set; return a "
            "Dataset, such as TensorDataset(x, y), two of them, a DataLoader, batches, or an array"
        )
    if isinstance(made, IterableDataset):
        return Examples(
            lambda feed: _limited(DataLoader(make_again(), feed.batch_size), feed), None
        )
    holds_batches = not hasattr(made, "__getitem__")
    if listed:  # a batch has more than one dimension, and as many targets as inputs
        inputs, targets, _ = split_batch(made[0])
        parts = tree_leaves([inputs] if targets is None else [inputs, targets])
        shapes = [getattr(part, "shape", ()) for part in parts]
        holds_batches = len({shape[:1] for shape in shapes}) == 1 and max(map(len, shapes)) > 1
    if holds_batches:
        return Examples(lambda feed: _limited(make_again(), feed), None)
    return Examples(partial(_sample_batches, made.__getitem__, len(made)), len(made))


def _from_array(array: np.ndarray, source: str) -> Examples:
    if array.dtype.kind not in "biuf" or array.ndim < 2 or not array.size:
        raise UserError(
            f"{source} holds {array.dtype} of shape {array.shape}; expected real numbers, "
            "with one input in each row, as in (1000, 8) or (1000, 3, 32, 32)"
        )
    pictures = None  # bytes as (N, H, W) or (N, H, W, 3), wherever their channels lie
    if array.dtype == np.uint8 and array.ndim == 3:
        pictures = array
    elif array.dtype == np.uint8 and array.ndim == 4:
        last = array if array.shape[3] in (1, 3) else np.moveaxis(array, 1, 3)
        pictures = {1: last[..., 0], 3: last}.get(last.shape[3])

    def batches(feed: Feed) -> Iterator[Batch]:
        if pictures is not None and feed.preprocess and not feed.takes_integers:
            yield from _sample_batches(
                lambda row: Image.fromarray(pictures[row]).convert("RGB"), len(array), feed
            )
            return
        dtype = np.int64 if feed.takes_integers and array.dtype.kind != "f" else np.float64
        for rows in feed.plan(len(array)):
            inputs = torch.from_numpy(np.ascontiguousarray(array[rows], dtype))
            yield Batch(inputs, None, list(map(sample_name, rows.tolist())))

    return Examples(batches, len(array))


def _sample_batches(read: Callable[[int], object], count: int, feed: Feed) -> Iterator[Batch]:
    """Read as a study streams its data, in this process. The targets stay a list."""
    split = StreamedSplit(_Samples(read, count, feed.preprocess), _CPU, 0, _stack_inputs)
    return split.batches(feed.plan(count), None)


@dataclass(frozen=True)
class _Samples:
    """Samples that have an id, and are preprocessed if they are pictures."""

    read: Callable[[int], object]
    count: int
    preprocess: Preprocess | None

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Batch:
        sample, target, own_id = split_batch(self.read(index))
        name = sample_name(index, own_id)
        if isinstance(sample, Image.Image):
            if self.preprocess is None:
                raise UserError(
                    "this trial does not say how to prepare an image, as it ran on detection or "
                    "your own data; leave out --data to use that data, or give tensors by "
                    "--data module:function"
                )
            if not isinstance(sample := self.preprocess(sample), Tensor):
                raise UserError(
                    f"preprocessing gives a {type(sample).__name__} for {name}; "
                    "make it return a tensor, as torchvision's to_tensor does"
                )
        return Batch(sample, target.item() if getattr(target, "ndim", 1) == 0 else target, name)


def _stack_inputs(samples: Sequence[Batch]) -> Batch:
    inputs, targets, ids = map(list, zip(*samples, strict=True))
    try:
        return Batch(default_collate(inputs), targets, ids)
    except (RuntimeError, TypeError) as error:
        raise UserError(
            f"the samples from {ids[0]} on do not stack into a batch ({error}); give them one "
            "shape, use --batch-size 1, or return a DataLoader with a collate_fn"
        ) from error


def _limited(batches: Iterable[object], feed: Feed) -> Iterator[Batch]:
    """A user's own batches, with ids, up to the limit."""
    seen = 0
    for given in batches:
        batch = tree_map_only(
            np.ndarray,
            lambda x: torch.tensor(x) if x.dtype.kind in "biuf" else x,
            split_batch(given),
        )
        size = batch.size if feed.limit is None else min(batch.size, feed.limit - seen)
        inputs, targets, ids = batch
        if size < batch.size:
            inputs, targets = (_first(size, batch.size, part) for part in (inputs, targets))
        names = [sample_name(seen + row, None if ids is None else ids[row]) for row in range(size)]
        yield Batch(inputs, targets, names)
        if (seen := seen + size) == feed.limit:
            return


def _first(count: int, size: int, part: object) -> object:
    """The first `count` of the `size` samples in a batch's inputs or targets."""
    if isinstance(part, tuple | list) and len(part) == size:
        return part[:count]
    return map_tensors(lambda x: x[:count] if x.ndim else x, part)
