"""The GPU as vLLM sees it, which a switch can make an older one than it is."""

import functools
import os

import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from dsa_indexer import checks
from dsa_indexer.cuda import target

VARIABLE = "DSA_INDEXER_AS_GPU"
OLDER_GPUS = {"sm_80": (8, 0), "sm_89": (8, 9)}


def pretend_if_asked() -> None:
    """vLLM and the plugin then take every path that they take on that GPU."""
    if name := os.environ.get(VARIABLE):
        checks.choice(VARIABLE, name, tuple(OLDER_GPUS))
        older = DeviceCapability(*OLDER_GPUS[name])
        type(current_platform).get_device_capability = classmethod(lambda cls, device_id=0: older)
        type(current_platform).is_arch_support_pdl = classmethod(lambda cls: False)  # which asks PyTorch
        os.environ["DSA_INDEXER_CUDA_KERNELS"] = "triton"


def capability() -> tuple[int, int]:
    major, minor = current_platform.get_device_capability()
    return major, minor


@functools.cache
def has_fp8() -> bool:
    return current_platform.is_cuda() and capability() >= target.FIRST_FP8_CAPABILITY


def describe(device: torch.device) -> target.Target:
    real = target.describe(device)
    return target.for_capability(capability(), real.multiprocessors) if device.type == "cuda" else real
