"""Wraps a back end in whatever a config and a process group add. A plain config gets the back end itself."""

from collections.abc import Callable
from typing import NamedTuple

from dsa_indexer.backend import Backend
from dsa_indexer.config import IndexerConfig, derived
from dsa_indexer.families.head_groups import HeadGroups
from dsa_indexer.portable import Portable
from dsa_indexer.sharding.base import Context, Sharded
from dsa_indexer.sharding.options import ShardOptions
from dsa_indexer.sharding.ranks import Ranks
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
