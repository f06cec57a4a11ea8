"""Run a model or a user's code, and leave modes and random state as they were."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def in_mode(model: nn.Module, *, train: bool) -> Iterator[None]:
    """Put the model in train or eval mode, and afterwards give each module its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.train(train)
        yield
    finally:
        model.train(modes[0][1])  # models override this, to drop caches or unmerge weights
        for module, training in modes:
            module.training = training


@contextmanager
def random_state_kept(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch, on the CPU and these devices."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch. A GPU's is left as it is."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
