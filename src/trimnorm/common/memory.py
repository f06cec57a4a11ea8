"""Measure the peak memory of a piece of work."""

import os
from collections.abc import Callable

import torch


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """Run `work`, and return the most that torch had allocated beyond what it had before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints its start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    events, allocations = list(profile.kineto_results.experimental_event_tree()), []
    while events:
        events += (event := events.pop()).children
        if event.name == "[memory]":
            allocations.append((event.start_time_ns, event.extra_fields))
    # By address, since the profiler may also report the release of an older block, at a stale size.
    sizes: dict[int, int] = {}
    held = peak = 0
    for _, block in sorted(allocations, key=lambda allocation: allocation[0]):
        held -= sizes.pop(block.ptr, 0)
        if block.alloc_size > 0:
            sizes[block.ptr] = block.alloc_size
            peak = max(peak, held := held + block.alloc_size)
    return peak
