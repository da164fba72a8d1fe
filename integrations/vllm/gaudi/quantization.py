"""Fits the layer to an FP8 KV cache, and to Intel Neural Compressor, which replaces modules by class and name."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dsa_indexer.platforms import Platform

CONFIG_VARIABLE = "QUANT_CONFIG"
INDEXER_MODULES = r"\.indexer\."


@contextlib.contextmanager
def indexer_left_alone() -> Iterator[None]:
    """Blocks the indexer's projections. Stock calibration never runs them, and an unmeasured module raises."""
    if not (given := os.environ.get(CONFIG_VARIABLE)):
        yield
        return
    try:
        config = json.loads(Path(given).read_bytes())
        blocked = config.setdefault("blocklist", {})
        blocked["names"] = [*blocked.get("names", ()), INDEXER_MODULES]
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise ValueError(f"{CONFIG_VARIABLE} must name a Neural Compressor config, got {given}: {error}") from None
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(config))
        os.environ[CONFIG_VARIABLE] = str(path)
        try:
            yield
        finally:
            os.environ[CONFIG_VARIABLE] = given


@contextlib.contextmanager
def fp8_latents_allowed(host_attention: Any) -> Iterator[None]:
    """Later revisions refuse them if their own attention is given a buffer of indices, though it will never run."""
    make = host_attention.__init__
    host_attention.__init__ = lambda *args, topk_indices_buffer=None, **kwargs: make(*args, **kwargs)
    try:
        yield
    finally:
        host_attention.__init__ = make


def latent_scale(attention: Any, platform: Platform) -> torch.Tensor | None:
    """What a cached FP8 latent is multiplied by, where calibration gave a scale other than 1."""
    cache = attention.impl.latent_cache_k
    if type(cache).__name__ != "PatchedVLLMKVCache" or cache.is_dynamic_quantization:
        return None
    if not hasattr(cache, "dequant_output"):  # it is being measured
        return None
    scale = cache.dequant_output(platform.to_fp8(torch.ones(1, device=platform.device))).float().reshape(())
    return None if float(scale) == 1 else scale
