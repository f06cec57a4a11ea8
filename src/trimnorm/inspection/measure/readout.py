"""A step's figures on their way to the host, without waiting for a GPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimnorm.inspection.measure.spikes import Step


class Readout:
    """One copy for each device and dtype. The step's sketch and ids come along, in place."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._devices: set[torch.device] = set()
        self._figures: list[Any] = [*step.peaks, *step.nonfinite, step.scale]
        groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
        for index, figure in enumerate(self._figures):
            if isinstance(figure, Tensor):
                groups.setdefault((figure.device, figure.dtype), []).append(index)
        self._copies = [
            (indices, self._sent(torch.stack([self._figures[index] for index in indices])))
            for indices in groups.values()
        ]
        step.sketch, step.ids = self._sent(step.sketch), self._sent(step.ids)
        self._events = [torch.cuda.current_stream(each).record_event() for each in self._devices]

    def _sent(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_cuda:
            self._devices.add(value.device)
        return value.to("cpu", non_blocking=value.is_cuda)

    def arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def read(self) -> tuple[np.ndarray, np.ndarray, float]:
        """The peaks, the counts of infs and NaNs, and the loss's scale."""
        for event in self._events:
            event.synchronize()
        for indices, copy in self._copies:
            for index, value in zip(indices, copy.tolist(), strict=True):
                self._figures[index] = value
        figures = np.array(self._figures, np.float64)
        peaks, nonfinite = figures[:-1].reshape(2, -1)
        return peaks, nonfinite, figures[-1]
