"""Copy results from a GPU to the host in the background, so that measuring never stalls it."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Transfer(NamedTuple):
    callback: Callable[..., None]
    results: list[object]
    copies: list[tuple[list[int], Tensor]]  # places in `results`, and those tensors stacked
    events: list[torch.cuda.Event]  # that complete when the copies have arrived


class HostQueue:
    """Calls functions on results once these have reached the host, in the order given.

    On a CPU every call happens at once.
    """

    def __init__(self) -> None:
        self._transfers: deque[_Transfer] = deque()

    def put(self, callback: Callable[..., None], results: Sequence[object]) -> None:
        """Have `callback(*results)` called in its turn, with a NumPy copy of each tensor."""
        alike: dict[tuple[torch.device, torch.dtype, torch.Size], dict[int, Tensor]] = {}
        for place, result in enumerate(results):
            if isinstance(result, Tensor):
                alike.setdefault((result.device, result.dtype, result.shape), {})[place] = result
        # A step has hundreds of scalars, so those that are alike travel together.
        copies = [
            (list(group), torch.stack([*group.values()]).to("cpu", non_blocking=on.type == "cuda"))
            for (on, _, _), group in alike.items()
        ]
        events = record_events({device for device, _, _ in alike})
        self._transfers.append(_Transfer(callback, list(results), copies, events))
        self.flush(leave=len(self._transfers))

    def flush(self, leave: int = 0) -> None:
        """Make the calls whose results have arrived, and wait until at most `leave` remain."""
        while self._transfers:
            callback, results, copies, events = self._transfers[0]
            if len(self._transfers) <= leave and not all(event.query() for event in events):
                return
            self._transfers.popleft()
            for event in events:
                event.synchronize()
            for places, stacked in copies:
                for place, array in zip(places, stacked.numpy(), strict=True):
                    results[place] = array
            callback(*results)


def record_events(devices: Iterable[torch.device]) -> list[torch.cuda.Event]:
    """Mark the work that is queued so far on each of these devices that is a CUDA GPU."""
    return [torch.cuda.current_stream(on).record_event() for on in devices if on.type == "cuda"]
