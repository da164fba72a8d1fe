"""Assembles an indexer's back end, and shows adapters and commands the little that they need of it."""

from collections.abc import Callable
from typing import NamedTuple

from dsa_indexer import dispatch
from dsa_indexer.backend import AttentionBackend, Backend, Traits, Warmup
from dsa_indexer.budget import Budget
from dsa_indexer.config import IndexerConfig, derived
from dsa_indexer.dispatch import BackendChoice
from dsa_indexer.families.head_groups import HeadGroups
from dsa_indexer.families.unscaled_keys import UnscaledKeys
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.plan import Plan
from dsa_indexer.platforms import Platform
from dsa_indexer.sharding.base import Context, Sharded
from dsa_indexer.sharding.key_shard import KeyShard
from dsa_indexer.sharding.options import ShardOptions
from dsa_indexer.sharding.ranks import Ranks


class Runtime(NamedTuple):
    """`Indexer.runtime`. It is for this package's own adapters and commands, and may change between releases."""

    platform: Platform
    traits: Traits
    budget: Budget
    ranks: Ranks | None
    key_shard: KeyShard
    warmup: Callable[[list[int]], Warmup]
    scored_pairs: Callable[[Plan], int]
    make_attention: Callable[[AttentionShape], AttentionBackend]


class Assembly(NamedTuple):
    backend: Backend
    sharded: Sharded | None  # within it
    runtime: Runtime


def assemble(
    config: IndexerConfig,
    choice: BackendChoice,
    platform: Platform,
    budget: Budget,
    ranks: Ranks | None,
    options: ShardOptions,
) -> Assembly:
    """Wraps the back end in whatever the config and a process group add. A plain config gets the back end itself."""

    def make_backend(own: IndexerConfig, part: Budget) -> Backend:
        if not own.key_format.is_unscaled_fp8:
            return dispatch.create_backend(choice, own, platform, part)
        return UnscaledKeys(own, dispatch.create_backend(choice, UnscaledKeys.inner_config(own), platform, part))

    def make_attention(shape: AttentionShape) -> AttentionBackend:
        return dispatch.create_attention(choice, config, shape, platform, budget)

    options.check(config, ranks is not None)
    groups = config.head_groups
    one_group = config if groups is None else derived(config, num_heads=config.num_heads // groups, head_groups=None)
    sharded = None if ranks is None else options.create(one_group, budget, Context(ranks, make_backend))
    backend = sharded or make_backend(one_group, budget)
    if groups is not None:
        backend = HeadGroups(config, backend, budget)
    runtime = Runtime(
        platform, backend.traits, budget, ranks, backend.key_shard, backend.warmup, backend.scored_pairs, make_attention
    )
    return Assembly(backend, sharded, runtime)
