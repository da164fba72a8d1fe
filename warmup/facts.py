"""What compiled graphs depend on."""

import dataclasses
import hashlib
import importlib.util
import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import dsa_indexer
from dsa_indexer import Indexer

PACKAGES = ("triton", "habana-torch-plugin", "vllm", "vllm-gaudi", "nvidia-cuda-nvrtc")
COMPILER_VARIABLE = re.compile(r"(TORCHINDUCTOR|TRITON|PT_HPU)_(?!.*CACHE_(DIR|CONFIG)).*|CXX|CC")
SOURCE_SUFFIXES = (".py", ".cu", ".cuh")


def software_versions() -> dict[str, str]:
    versions = {
        "dsa-indexer": dsa_indexer.__version__,
        "dsa-indexer source": _source_digest(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in PACKAGES:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def indexer_facts(indexer: Indexer, num_blocks: int, token_totals: Sequence[int], folder: Path) -> dict[str, Any]:
    runtime = indexer.runtime
    facts = {
        "config": dataclasses.asdict(indexer.config),
        "ranks": runtime.ranks.size if runtime.ranks else 1,
        "buckets": list(token_totals),
        "num_blocks": num_blocks,
        "chip": runtime.platform.chip(),
        "backend": f"{indexer.backend}: {runtime.traits.detail}",
        "software": software_versions(),
        "variables": {name: value for name, value in os.environ.items() if COMPILER_VARIABLE.fullmatch(name)},
    }
    if indexer.device.type == "cpu":
        facts["threads"] = torch.get_num_threads()  # Inductor writes the count into its loops
    if indexer.device.type == "cuda":
        facts["folder"] = str(folder)  # Triton records its files by their absolute paths
    return facts


def _source_digest() -> str:
    """Two installs from git may share a version."""
    digest = hashlib.sha256()
    for package in ("hpu", "cuda"):
        spec = importlib.util.find_spec(f"{dsa_indexer.__name__}.{package}")
        assert spec is not None
        assert spec.origin is not None
        for path in sorted(Path(spec.origin).parent.rglob("*")):
            if path.suffix in SOURCE_SUFFIXES:
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
