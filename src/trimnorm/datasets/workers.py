"""DataLoaders whose workers start once for a trial, and are ended only by it."""

import copy
import io
import pickle
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from trimnorm._torch import end_data_workers
from trimnorm.common.processes import children_deaf_to, end_with_parent
from trimnorm.errors import UserError

Request = list[tuple[int, int]]  # the index and the seed of each sample of a batch
T = TypeVar("T")

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_loaders: ContextVar[dict[Dataset, DataLoader] | None] = ContextVar("loaders", default=None)


class _EpochSampler(Sampler[Request]):
    """Holds the requests of the epoch that is under way, if one is."""

    requests: Iterable[Request] | None = None

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests or ())


@contextmanager
def workers_kept() -> Iterator[None]:
    """Within this block workers outlast an epoch, since spawning them takes seconds.

    They also ignore Ctrl-C and SIGTERM, which terminals and schedulers send to every process, so
    that the trial can finish its step and save.
    """
    loaders: dict[Dataset, DataLoader] = {}
    token = _loaders.set(loaders)
    try:
        yield
    finally:
        _loaders.reset(token)
        for loader in loaders.values():
            end_data_workers(loader)


def read(
    dataset: Dataset[T], requests: Iterable[Request], workers: int, *, pin_memory: bool
) -> Iterator[T]:
    """Yield `dataset[request]` for each request, in order."""
    kept = _loaders.get()
    loader = (kept or {}).get(dataset)
    sampler = _EpochSampler() if loader is None else cast(_EpochSampler, loader.sampler)
    if not workers or sampler.requests is not None:
        # A loader serves one epoch at a time, and an evaluation may want training batches too.
        yield from map(dataset.__getitem__, requests)
        return
    if loader is None:
        loader = DataLoader(
            _ByValue(dataset),
            batch_size=None,
            sampler=sampler,
            num_workers=workers,
            persistent_workers=kept is not None,
            worker_init_fn=None if kept is None else _obey_only_the_trial,
            collate_fn=copy.copy,  # the default would turn the batch's tuples into lists
            pin_memory=pin_memory,
            generator=torch.Generator(),  # or the loader would draw from the global one
        )
        if kept is not None:
            kept[dataset] = loader
    sampler.requests = requests
    try:
        with nullcontext() if kept is None else children_deaf_to(*_STOP_SIGNALS):
            batches = iter(loader)
        yield from batches
    finally:
        sampler.requests = None


def _obey_only_the_trial(worker: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # a fork server passes on its own mask
    end_with_parent()


@dataclass
class _ByValue(Dataset[T]):
    """A Dataset that reaches a spawned worker even if it holds a lambda or a notebook's class."""

    dataset: Dataset[T]

    def __getitem__(self, request: Request) -> T:
        return self.dataset[request]

    def __getstate__(self) -> tuple[bytes, list[Tensor]]:
        import cloudpickle

        # Tensors are left to torch's own pickling, which shares them in place of copying.
        tensors: list[Tensor] = []

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, value: object) -> int | None:
                if not isinstance(value, Tensor):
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
        return buffer.getvalue(), tensors

    def __setstate__(self, state: tuple[bytes, list[Tensor]]) -> None:
        content, tensors = state

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Tensor:
                return tensors[place]

        self.dataset = Unpickler(io.BytesIO(content)).load()
