"""Defines kernels that no step's sizes or addresses can make Triton compile again, and launches them cheaply."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dsa_indexer.checks import FP8

INTERPRETED = bool(triton.knobs.runtime.interpret)

_kernels: list[Any] = []
_other_kernels: set[Hashable] = set()


class Kernel:
    """Triton's own launch inspects every argument, and takes longer than a decode's kernels. This one finds the
    variant from the few things that can select it. Constants are passed by name, and FP8 tensors arrive as bytes."""

    def __init__(self, function: Callable[..., None], aligned: tuple[str, ...]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._constants = [each.name for each in parameters if each.annotation is tl.constexpr]
        arguments = [each for each in parameters if each.name not in self._constants]
        self._pointers = [place for place, each in enumerate(arguments) if each.annotation is tl.tensor]
        self._aligned = [place for place, each in enumerate(arguments) if each.name in aligned]
        self._variants: dict[Hashable, dict[Hashable, Any]] = {}  # by their constants, and then by their traits
        self.jit = triton.jit(function, do_not_specialize=[each.name for each in arguments if each.name not in aligned])
        _kernels.append(self.jit)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        return lambda *arguments, **constants: self.with_constants(**constants)(grid, *arguments)

    def with_constants(self, **constants: Any) -> Callable[..., None]:
        """The result takes a grid and the other arguments. Passing and comparing constants is much of a launch."""
        if INTERPRETED:
            return functools.partial(self._launch_through_triton, constants)
        return functools.partial(self._launch, self._variants.setdefault(tuple(constants.values()), {}), constants)

    def _launch(
        self, variants: dict[Hashable, Any], constants: dict[str, Any], grid: tuple[int, ...], *arguments: Any
    ) -> None:
        values, device = [*arguments], torch._C._cuda_getDevice()
        traits = [device]
        for place in self._pointers:
            if (tensor := values[place]) is not None:
                values[place], tensor = tensor.data_ptr(), tensor.dtype
            traits.append(tensor)
        for place in self._aligned:
            value = values[place] or 0
            traits.append(1 if value == 1 else 0 if value % 16 else 16)
        if (known := variants.get(key := tuple(traits))) is None:
            variant = self._launch_through_triton(constants, grid, *arguments)
            handles = variant.function, variant.packed_metadata, None, None, None  # the last three are for hooks
            variants[key] = variant.run, handles, [constants[name] for name in self._constants]
        else:
            run, handles, ordered_constants = known
            run(*(*grid, 1, 1)[:3], torch._C._cuda_getCurrentRawStream(device), *handles, *values, *ordered_constants)

    def _launch_through_triton(self, constants: dict[str, Any], grid: tuple[int, ...], *arguments: Any) -> Any:
        """Triton refuses FP8 pointers on GPUs without FP8."""
        as_bytes = (each.view(torch.uint8) if getattr(each, "dtype", None) == FP8 else each for each in arguments)
        return self.jit[grid](*as_bytes, **constants)


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Triton specialises on each pointer's alignment, and on integers that are 1 or multiples of 16.

    This allows it for the `aligned` arguments alone, whose alignment never changes while serving.
    """
    return lambda function: Kernel(function, aligned)


def dependent_launch(supported: bool) -> dict[str, bool]:
    """The constants of a kernel that calls `follow`, and so may start before the one ahead of it has ended."""
    return {"DEPENDENT": supported, "launch_pdl": supported}


@triton.jit
def follow(DEPENDENT: tl.constexpr) -> None:
    """Waits for the kernel ahead, and then lets the next one start."""
    if DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def _unchanged(value: tl.tensor) -> tl.tensor:
    return value


# Marks a loop's bound. Triton 3.6's interpreter cannot make an int of one under NumPy 2.4 or later.
bound = (lambda value: value.handle.data.item()) if INTERPRETED else triton.jit(_unchanged)


def launching(device: torch.device) -> AbstractContextManager[Any]:
    if INTERPRETED:
        return np.errstate(all="ignore")  # NaN and infinity are ordinary values here
    # Triton launches on the current device, whatever its arguments.
    is_current = device.type != "cuda" or device.index == torch._C._cuda_getDevice()
    return nullcontext() if is_current else torch.cuda.device(device)


def note_compiled(kernels: Iterable[Hashable]) -> None:
    """Has `compilations` count kernels that are not Triton's."""
    _other_kernels.update(kernels)


def compilations() -> int:
    """How many variants have been built or loaded in this process."""
    if INTERPRETED:
        return 0
    return len(_other_kernels) + sum(len(variants) for each in _kernels for variants, *_ in each.device_caches.values())
