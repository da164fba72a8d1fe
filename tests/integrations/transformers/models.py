"""Tiny models, and padded batches for them."""

import copy
import functools

import torch

from dsa_indexer.scripts.bench.transformers_models import FAMILIES, RELEASE, SHARED, build, indexers

__all__ = ["FAMILIES", "RELEASE", "build", "indexers"]

COUNTS_TOKENS = RELEASE >= (5, 26)  # earlier releases give V3.2 and GLM a dense mask, and V4 positions alone
TOKEN_FAMILIES = ["deepseek_v32", "glm_moe_dsa"]
TOKENS = 61
_built = functools.cache(build)


def tiny(family, dtype=torch.float32, device="cpu"):
    return copy.deepcopy(_built(family)).to(device, dtype)


def batch(padding="none", tokens=TOKENS, device="cpu"):
    ids = torch.randint(1, SHARED["vocab_size"], (3, tokens), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    for entry, missing in ((0, 7), (2, tokens - 3)):
        where = {"none": slice(0), "left": slice(missing), "right": slice(-missing, None), "inner": slice(2, missing)}
        mask[entry, where[padding]] = 0
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}
