"""What the ways of sharding have in common."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer.backend import Backend, Wrapper
from dsa_indexer.budget import Budget
from dsa_indexer.checks import HostIntegers
from dsa_indexer.config import IndexerConfig
from dsa_indexer.planning.host import plan_from_host
from dsa_indexer.planning.plan import Plan
from dsa_indexer.sharding.ranks import Ranks


class Context(NamedTuple):
    ranks: Ranks
    make_backend: Callable[[IndexerConfig, Budget], Backend]


class HostArguments(NamedTuple):
    """Those of `Indexer.plan`, as given."""

    query_lens: HostIntegers
    seq_lens: HostIntegers
    block_table: torch.Tensor
    num_tokens: int | None
    slot_mapping: HostIntegers | None


class Sharded(Wrapper):
    """The inner back end gets part of the budget. The rest holds what ranks exchange, a round at a time."""

    def __init__(self, config: IndexerConfig, inner: Backend, budget: Budget, ranks: Ranks) -> None:
        super().__init__(config, inner, budget)
        self.ranks = ranks

    def plan_host(self, owner: str, arguments: HostArguments, prefilling: np.ndarray | None) -> Plan:
        return plan_from_host(self, owner, *arguments)

    def divide_device_plan(self, plan: Plan, query_start_loc: torch.Tensor) -> Plan:
        return plan


def sharded_purpose(backend_name: str) -> str:
    return f"this geometry on the sharded {backend_name} back end"


def query_bytes(config: IndexerConfig) -> int:
    """A row's copy of q and the weights, in the widest dtype."""
    return 4 * config.num_heads * (config.head_dim + 1)
