"""How much memory a layer holds for backward."""

from collections.abc import Callable

import torch
from torch import Tensor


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
