"""Wraps a back end in whatever a config and a process group add. A plain config gets the back end itself."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from dsa_indexer.backend import Backend
from dsa_indexer.config import IndexerConfig, derived
from dsa_indexer.head_groups import HeadGroups
from dsa_indexer.portable import Portable
from dsa_indexer.sharding.base import Context, Sharded
from dsa_indexer.sharding.options import ShardOptions
from dsa_indexer.sharding.ranks import Ranks, require_agreement
from dsa_indexer.unscaled import UnscaledKeys

MakeBackend = Callable[[IndexerConfig], Backend]


class Assembly(NamedTuple):
    backend: Backend
    sharded: Sharded | None  # within it


def assemble(
    config: IndexerConfig, make: MakeBackend, portable: Portable, ranks: Ranks | None, options: ShardOptions
) -> Assembly:
    def with_key_format(own: IndexerConfig) -> Backend:
        if own.scale_format != "none" or own.cache_dtype != "fp8":
            return make(own)
        return UnscaledKeys(own, make(derived(own, scale_format="ue8m0")), portable)

    options.check(config, ranks is not None)
    groups = config.head_groups
    one_group = config if groups is None else derived(config, num_heads=config.num_heads // groups, head_groups=None)
    sharded = None if ranks is None else options.create(one_group, Context(ranks, portable, with_key_format))
    backend = sharded or with_key_format(one_group)
    return Assembly(backend if groups is None else HeadGroups(config, backend), sharded)


def assemble_on_every_rank(
    config: IndexerConfig,
    make: MakeBackend,
    portable: Portable,
    ranks: Ranks,
    options: ShardOptions,
    validate: bool,
    device: torch.device,
) -> Assembly:
    """Fails on all ranks or on none, since one left out would leave the others waiting."""
    facts = {**dataclasses.asdict(config), **options._asdict(), "validate": validate}
    try:
        assembly = assemble(config, make, portable, ranks, options)
    except (RuntimeError, TypeError, ValueError) as error:
        require_agreement(ranks, device, {**facts, "the outcome of Indexer()": str(error)})
        raise
    backend = assembly.backend
    built = {"the outcome of Indexer()": "success", "backend": backend.name, "fp8_max": backend.fp8_max}
    require_agreement(ranks, device, {**facts, **built})
    return assembly
