"""Results on their way from a GPU, so that a whole batch's need one wait."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Inbox:
    def __init__(self) -> None:
        self._posted: list[tuple[Callable[..., None], list[Any]]] = []
        self._devices: set[torch.device] = set()

    def post(self, take: Callable[..., None], results: Sequence[Any]) -> None:
        """Have `take(*results)` called in its turn, with tensors as NumPy arrays.

        That is at once, unless it or one before it has to come from a GPU.
        """
        self._posted.append((take, [self._sent(each) for each in results]))
        if not self._devices:
            self.deliver()

    def deliver(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)
        posted, self._posted, self._devices = self._posted, [], set()
        for take, results in posted:
            # A list: unpacking a generator would park one more tuple in Python's free list.
            take(*[each.numpy() if isinstance(each, Tensor) else each for each in results])

    def _sent(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_cuda:
            self._devices.add(value.device)
        return value.to("cpu", non_blocking=value.is_cuda)
