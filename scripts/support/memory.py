"""Measures an indexer's memory on whatever device it runs."""

import gc
import itertools
import os
from collections.abc import Callable

import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu import gaudi


def peak_scratch(indexer: Indexer, action: Callable[[], object]) -> int:
    """The most bytes in use at once during `action`, by the allocator's own count, with the scratch held before it.

    Give `select` an `out`, or its result counts too.
    """
    held = indexer.runtime.budget.scratch.held
    gc.collect()  # or garbage that is freed meanwhile would hide as much scratch
    if indexer.device.type == "hpu":
        return held + gaudi.peak_memory_during(action)
    if indexer.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(indexer.device)
        before = torch.cuda.memory_allocated(indexer.device)
        action()
        return held + torch.cuda.max_memory_allocated(indexer.device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces itself on stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return held + max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
