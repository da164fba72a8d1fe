"""The kernels that a piece of work launches, as PyTorch's profiler sees them."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from dsa_indexer.scripts.support.verify import require

TOP_KERNELS, NAME_LENGTH = 25, 120


def profile(run: Callable[[], int]) -> dict[str, Any]:
    """Figures for one of the steps that `run` takes and counts. Copies count as kernels."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        steps = run()
        torch.cuda.synchronize()
    events = [
        (event.time_range.start, event.time_range.end, event.name[:NAME_LENGTH])
        for event in profiler.events() or ()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    require(events, "PyTorch's profiler saw no kernel")
    return summarise(events, steps)


def summarise(events: list[tuple[float, float, str]], steps: int) -> dict[str, Any]:
    """From each kernel's start and end in microseconds, and its name.

    `kernel_ms` is their sum. `busy_ms` counts once what overlaps, as under programmatic dependent launch.
    """
    times: dict[str, float] = {}
    busy, latest = 0.0, -float("inf")
    for start, end, name in sorted(events):
        times[name] = times.get(name, 0) + end - start
        busy += max(end - max(start, latest), 0)
        latest = max(latest, end)
    launches = Counter(name for _, _, name in events)

    def milliseconds(microseconds: float) -> float:
        return round(microseconds / 1e3 / steps, 4)

    return {
        "kernel_ms": milliseconds(sum(times.values())),
        "busy_ms": milliseconds(busy),
        "launches": round(len(events) / steps, 1),
        "top_kernels": [
            {"name": name, "ms": milliseconds(times[name]), "launches": round(launches[name] / steps, 1)}
            for name in sorted(times, key=times.__getitem__, reverse=True)[:TOP_KERNELS]
        ],
    }
