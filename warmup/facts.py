"""What compiled graphs depend on."""

import dataclasses
import platform
from collections.abc import Sequence
from importlib import metadata
from typing import Any

import torch

import dsa_indexer
from dsa_indexer import Indexer

PACKAGES = ("triton", "habana-torch-plugin", "vllm", "vllm-gaudi")


def software_versions() -> dict[str, str]:
    versions = {
        "dsa-indexer": dsa_indexer.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def indexer_facts(indexer: Indexer, num_blocks: int, token_totals: Sequence[int]) -> dict[str, Any]:
    return {
        "config": dataclasses.asdict(indexer.config),
        "buckets": list(token_totals),
        "num_blocks": num_blocks,
        "chip": indexer._backend.chip(),
        "backend": f"{indexer.backend}: {indexer._backend.detail}",
        "software": software_versions(),
    }
