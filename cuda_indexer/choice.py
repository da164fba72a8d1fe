"""Chooses between the Hopper kernels and Triton's, and says why."""

import os
from typing import Any

import torch

from dsa_indexer import checks
from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda.hopper.pipeline import HopperPipeline
from dsa_indexer.cuda.hopper.runtime import compiler
from dsa_indexer.cuda.hopper.scoring.launch import HEAD_COUNTS, HEAD_DIM
from dsa_indexer.cuda.pipeline import Pipeline
from dsa_indexer.cuda.target import Target
from dsa_indexer.cuda.triton.pipeline import TritonPipeline

VARIABLE = "DSA_INDEXER_CUDA_KERNELS"
HOPPER = "sm_90"


def create_pipeline(config: IndexerConfig, device: torch.device, target: Target, budget: Budget) -> Pipeline[Any]:
    wanted = os.environ.get(VARIABLE) or "auto"
    checks.choice(VARIABLE, wanted, ("auto", "hopper", "triton"))
    obstacle = f"{VARIABLE} asks for Triton's" if wanted == "triton" else _obstacle_to_hopper(config, target)
    if obstacle is None:
        return HopperPipeline(config, device, target, budget)
    if wanted == "hopper":
        raise ValueError(f"{VARIABLE} asks for the Hopper kernels, but {obstacle}")
    pipeline = TritonPipeline(config, device, target, budget)
    if target.name == HOPPER:
        pipeline.detail += f" (not the Hopper kernels: {obstacle})"
    return pipeline


def _obstacle_to_hopper(config: IndexerConfig, target: Target) -> str | None:
    if target.name != HOPPER:
        return f"they need {HOPPER}, got {target.name}"
    if not target.has_fp8:
        return "emulate_fp8 is set"
    if not config.key_format.is_fp8 or config.head_dim != HEAD_DIM or config.num_heads not in HEAD_COUNTS:
        return f"they need an FP8 cache, and {' or '.join(map(str, HEAD_COUNTS))} heads of {HEAD_DIM}"
    if config.key_format.exponent_bytes:
        return f"they do not read scale_format={config.scale_format!r}"
    return compiler.absence()
