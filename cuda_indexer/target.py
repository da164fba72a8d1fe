"""What the kernels may assume of a GPU."""

from typing import NamedTuple

import torch

from dsa_indexer.checks import Unavailable
from dsa_indexer.cuda.triton.jit import INTERPRETED

OLDEST_CAPABILITY = (8, 0)
FIRST_FP8_CAPABILITY = (8, 9)
FIRST_DEPENDENT_LAUNCH_CAPABILITY = (9, 0)


class Target(NamedTuple):
    name: str
    has_fp8: bool
    multiprocessors: int
    has_dependent_launch: bool = False


def describe(device: torch.device, emulate_fp8: bool = False) -> Target:
    if INTERPRETED:
        return Target("Triton's interpreter", has_fp8=False, multiprocessors=1)  # its FP8 casts round wrongly
    if device.type != "cuda":
        raise ValueError(f"the cuda back end needs a GPU, or TRITON_INTERPRET=1 on a CPU; got device {device}")
    if torch.version.hip:
        raise Unavailable("the cuda back end needs an NVIDIA GPU, got a ROCm one; pass backend='hpu' for plain PyTorch")
    properties = torch.cuda.get_device_properties(device)
    gpu = for_capability((properties.major, properties.minor), properties.multi_processor_count)
    return gpu._replace(has_fp8=False, has_dependent_launch=False) if emulate_fp8 else gpu


def for_capability(capability: tuple[int, int], multiprocessors: int) -> Target:
    name = f"sm_{capability[0]}{capability[1]}"
    if capability < OLDEST_CAPABILITY:
        raise Unavailable(f"the cuda back end needs sm_80 or later, got {name}; pass backend='hpu' for plain PyTorch")
    has_fp8, has_dependent_launch = capability >= FIRST_FP8_CAPABILITY, capability >= FIRST_DEPENDENT_LAUNCH_CAPABILITY
    return Target(name, has_fp8, multiprocessors, has_dependent_launch)
