"""How much memory a piece of work holds."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from trimnorm.bench.timing import Work


def saved_bytes(forward: Callable[[], Tensor]) -> int:
    """What autograd keeps for backward, each storage once."""
    storages = {}

    def note(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage  # held, so that no address comes twice

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        output = forward()
    if (stats := getattr(output.grad_fn, "stats", None)) is not None:  # ours, for each channel
        note(stats)
    return sum(storage.nbytes() for storage in storages.values())


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that torch had allocated during the work, beyond what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
