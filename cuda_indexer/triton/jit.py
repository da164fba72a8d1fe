"""Defines kernels that no step's sizes or addresses can make Triton compile again."""

import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

INTERPRETED = bool(triton.knobs.runtime.interpret)

_kernels: list[Any] = []
_other_kernels: set[Hashable] = set()


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Any]:
    """Triton specialises on each pointer's alignment, and on integers that are 1 or multiples of 16.

    This allows it for the `aligned` arguments alone, whose alignment never changes while serving.
    """

    def define(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters.values()
        varying = [each.name for each in parameters if each.annotation is not tl.constexpr and each.name not in aligned]
        _kernels.append(triton.jit(function, do_not_specialize=varying))
        return _kernels[-1]

    return define


def _unchanged(value: tl.tensor) -> tl.tensor:
    return value


# Marks a loop's bound. Triton 3.6's interpreter cannot make an int of one under NumPy 2.4 or later.
bound = (lambda value: value.handle.data.item()) if INTERPRETED else triton.jit(_unchanged)


def launching(device: torch.device) -> AbstractContextManager[Any]:
    if INTERPRETED:
        return np.errstate(all="ignore")  # NaN and infinity are ordinary values here
    # Triton launches on the current device, whatever its arguments.
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def note_compiled(kernels: Iterable[Hashable]) -> None:
    """Has `compilations` count kernels that are not Triton's."""
    _other_kernels.update(kernels)


def compilations() -> int:
    """How many variants have been built or loaded in this process."""
    if INTERPRETED:
        return 0
    return len(_other_kernels) + sum(len(variants) for each in _kernels for variants, *_ in each.device_caches.values())
