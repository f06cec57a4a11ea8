"""A TensorDataset, read a batch at a time: sample by sample takes longer than a small step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from trimnorm.datasets.batches import Batch
from trimnorm.datasets.streamed import at_most_float32


@dataclass(frozen=True)
class TensorSplit:
    """Gives the batches that a `StreamedSplit` would."""

    tensors: tuple[Tensor, ...]
    rows: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    def batches(self, plan: Sequence[np.ndarray], seeds: np.ndarray | None) -> Iterator[Batch]:
        for indices in plan:
            rows = torch.from_numpy(self.rows[indices])
            parts = (tensor.index_select(0, rows.to(tensor.device)) for tensor in self.tensors)
            yield Batch(*(at_most_float32(part).to(self.device) for part in parts))


def tensor_split(dataset: Any, rows: np.ndarray, device: torch.device) -> TensorSplit | None:
    """None for a Dataset that may do more to a sample than look it up."""
    if type(dataset) is Subset:
        return tensor_split(dataset.dataset, np.asarray(dataset.indices, np.int64)[rows], device)
    plain = type(dataset).__getitem__ is TensorDataset.__getitem__
    if not plain or len(dataset.tensors) not in (2, 3):
        return None
    pair = tuple(dataset.tensors[:2])  # a third holds ids
    if not all(map(torch.is_tensor, pair)):
        return None
    return TensorSplit(pair, rows % len(dataset), device)  # a Subset may count backwards
