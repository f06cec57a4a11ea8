"""The processes that read streamed data: started once for a trial, and ended only by it."""

import io
import pickle
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trimnorm._torch import end_data_workers
from trimnorm.common.processes import children_deaf_to, end_with_parent
from trimnorm.errors import UserError

_STOPS = signal.SIGINT, signal.SIGTERM


class _Requests:
    """A sampler whose content changes from one epoch to the next."""

    pending: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.pending)


@dataclass(eq=False)
class _Kept:
    """One trial's loaders. An idle one has its workers, and no epoch under way."""

    started: list[DataLoader] = field(default_factory=list)
    idle: dict[Dataset, list[DataLoader]] = field(default_factory=lambda: defaultdict(list))


_trials: list[_Kept] = []


@contextmanager
def workers_kept() -> Iterator[None]:
    """Within this block workers outlast an epoch, since spawning them takes seconds.

    They also outlast Ctrl-C and SIGTERM, which terminals and schedulers send to every process,
    so that the trial can finish its step and save.
    """
    _trials.append(kept := _Kept())
    try:
        yield
    finally:
        _trials.remove(kept)
        for loader in kept.started:
            end_data_workers(loader)


def read(dataset: Dataset, requests: Iterable[Any], workers: int, *, pin: bool) -> Iterator[Any]:
    """`dataset[request]` for each request, in order."""
    if not (workers and _trials):
        yield from _started(_loader(dataset, workers, pin, kept=False), requests)
        return
    kept = _trials[-1]
    idle = kept.idle[dataset]
    if idle:
        loader = idle.pop()
        results = _started(loader, requests)
    else:
        kept.started.append(loader := _loader(dataset, workers, pin, kept=True))
        with children_deaf_to(*_STOPS):
            results = _started(loader, requests)
    try:
        yield from results
    finally:
        idle.append(loader)


def _loader(dataset: Dataset, workers: int, pin: bool, kept: bool) -> DataLoader:
    return DataLoader(
        _Portable(dataset),
        batch_size=None,
        sampler=_Requests(),
        num_workers=workers,
        persistent_workers=kept,
        worker_init_fn=_serve_parent_alone if kept else None,
        collate_fn=_unchanged,
        pin_memory=pin,
        generator=torch.Generator(),  # or the loader would draw from the global one
    )


def _started(loader: DataLoader, requests: Iterable[Any]) -> Iterator[Any]:
    assert isinstance(loader.sampler, _Requests)
    loader.sampler.pending = requests
    # A worker that is not forked would run the caller's script again, and with it any sweep that
    # has no `__main__` guard. It needs nothing from there, since the data travels by value.
    script = sys.modules["__main__"]
    try:
        if loader.num_workers:
            sys.modules["__main__"] = ModuleType("__main__")
        return iter(loader)
    finally:
        sys.modules["__main__"] = script


def _serve_parent_alone(_worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # a fork server passes on its own mask
    end_with_parent()


def _unchanged(batch: Any) -> Any:
    return batch


@dataclass
class _Portable(Dataset):
    """Reaches a worker that is not forked even if it holds a lambda or a local class."""

    dataset: Dataset

    def __getitem__(self, request: Any) -> Any:
        return self.dataset[request]

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        # Tensors are left to torch's own pickling, which shares them in place of copying.
        tensors: list[torch.Tensor] = []

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if not isinstance(value, torch.Tensor):
                    return None
                tensors.append(value)
                return len(tensors) - 1

        try:
            Pickler(buffer := io.BytesIO()).dump(self.dataset)
        except (pickle.PickleError, TypeError) as error:
            raise UserError(
                f"the data cannot be sent to worker processes ({error}); open files and "
                "connections within __getitem__, or set data.workers = 0"
            ) from error
        return _unpickled, (buffer.getvalue(), tensors)


def _unpickled(content: bytes, tensors: list[torch.Tensor]) -> Dataset:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> torch.Tensor:
            return tensors[place]

    return Unpickler(io.BytesIO(content)).load()
