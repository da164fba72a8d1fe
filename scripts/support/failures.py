"""Tells kinds of failure apart, so that each has its own exit status."""

import errno
import re
import sys
import traceback
from collections.abc import Callable, Iterator

import torch

from dsa_indexer.checks import Unavailable
from dsa_indexer.scripts.support.verify import Mismatch

EXIT_WRONG_RESULT, EXIT_BAD_INPUT, EXIT_CRASH, EXIT_OUT_OF_MEMORY, EXIT_INTERRUPTED = 1, 2, 3, 4, 130
DEVICE_PACKAGES = {"torch", "triton", "cuda", "habana_frameworks"}
# PyTorch's CPU allocator, CUDA's driver and libraries, and Gaudi's bridge all raise a plain RuntimeError.
OUT_OF_MEMORY = re.compile(
    r"out[ _]of[ _](?:host[ _]|device[ _])?memory|(?:can't|cannot) allocate memory|bad_alloc|alloc(?:ation)?[ _]failed",
    re.IGNORECASE,
)


def exit_status(program: str, work: Callable[[], int]) -> int:
    try:
        return work()
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Mismatch as error:
        print(f"{program}: wrong result: {error}", file=sys.stderr)
        return EXIT_WRONG_RESULT
    except Exception as error:
        if is_out_of_memory(error):
            print(f"{program}: out of memory: {error}", file=sys.stderr)
            return EXIT_OUT_OF_MEMORY
        if is_bad_input(error):
            print(f"{program}: error: {error}", file=sys.stderr)
            return EXIT_BAD_INPUT
        traceback.print_exc()
        return EXIT_CRASH


def is_out_of_memory(error: BaseException) -> bool:
    """Also where a compiler has wrapped the error in one of its own."""
    return any(
        isinstance(each, (MemoryError, torch.OutOfMemoryError))
        or (isinstance(each, OSError) and each.errno == errno.ENOMEM)
        or (isinstance(each, RuntimeError) and OUT_OF_MEMORY.search(str(each)))
        for each in _causes(error)
    )


def is_bad_input(error: BaseException) -> bool:
    """A refusal of a flag, a file or a missing requirement. What the device's software raises is never one."""
    if isinstance(error, Unavailable):
        return True
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    from_device = any(module.partition(".")[0] in DEVICE_PACKAGES for module in modules)
    return isinstance(error, (OSError, TypeError, ValueError)) and not from_device


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__
