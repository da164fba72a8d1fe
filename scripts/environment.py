"""The software and hardware that a report was made on."""

import os
import platform
from importlib import metadata

import torch

import dsa_indexer
from dsa_indexer import Indexer
from dsa_indexer.hpu import gaudi

PACKAGES = ("triton", "numpy", "habana-torch-plugin", "vllm", "vllm-gaudi")
VARIABLES = ("PT_HPU_LAZY_MODE", "PT_ENABLE_INT64_SUPPORT", "PT_HPU_USE_EAGER_FALLBACK", "TRITON_INTERPRET")


def describe_environment(indexer: Indexer) -> dict[str, str]:
    facts = {
        "dsa-indexer": dsa_indexer.__version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": str(torch.__version__),
    }
    for package in PACKAGES:
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    facts.update({name: os.environ[name] for name in VARIABLES if name in os.environ})
    return {**facts, "device": _device_name(indexer.device), "backend": indexer.backend, "reason": indexer.reason}


def _device_name(device: torch.device) -> str:
    if gaudi.drives(device):
        return gaudi.chip()
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"
