"""What the ways of sharding have in common."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from dsa_indexer.backend import Backend
from dsa_indexer.cache import Cache
from dsa_indexer.checks import HostIntegers
from dsa_indexer.config import IndexerConfig, budget_bytes, budget_error, with_budget_share
from dsa_indexer.planning.host import plan_from_host
from dsa_indexer.planning.plan import HostStep, Plan, Schedule
from dsa_indexer.planning.rows import iota
from dsa_indexer.portable import Portable
from dsa_indexer.sharding.ranks import Ranks
from dsa_indexer.wrapper import Wrapper

NO_STEP = HostStep(*np.zeros((3, 0), dtype=np.int64))


class Context(NamedTuple):
    ranks: Ranks
    portable: Portable
    make_backend: Callable[[IndexerConfig], Backend]


class HostArguments(NamedTuple):
    """Those of `Indexer.plan`, as given."""

    query_lens: HostIntegers
    seq_lens: HostIntegers
    block_table: torch.Tensor
    num_tokens: int | None
    slot_mapping: HostIntegers | None


class Sharded(Wrapper):
    """The inner back end gets part of the budget. The rest holds what ranks exchange, a round at a time."""

    def __init__(self, config: IndexerConfig, inner: Backend, context: Context) -> None:
        super().__init__(config, inner)
        self.ranks, self.portable = context.ranks, context.portable
        self._placeholder: torch.Tensor | None = None

    def plan_host(self, owner: str, arguments: HostArguments, prefilling: np.ndarray | None) -> Plan:
        return plan_from_host(self, owner, *arguments)

    def divide_device_plan(self, plan: Plan, query_start_loc: torch.Tensor) -> Plan:
        return plan

    def reserve(self) -> None:
        self.inner.reserve()
        size = budget_bytes(self.config) - budget_bytes(self.inner.config)
        self._placeholder = None  # freed before another is taken
        self._placeholder = torch.zeros(size, dtype=torch.int8, device=self.device)

    def adopt(self, cache: Cache) -> None:
        self.inner.adopt(cache)
        if not torch.compiler.is_compiling():
            self._placeholder = None  # the caches have been sized

    def empty_schedule(self) -> Schedule:
        with torch.inference_mode():
            return self.inner.schedule_host(NO_STEP)


def how_many_fit(backend: Backend, config: IndexerConfig, share: float, each: int, least: int, fixed: int = 0) -> int:
    """The largest power of two of items of `each` bytes that a share of the budget holds beside `fixed` bytes."""
    config = with_budget_share(config, share)
    least = 1 << (least - 1).bit_length()
    count = (budget_bytes(config) - fixed) // each
    if count < least:
        raise budget_error(config, f"sharded {backend.name}", fixed + least * each + 1)
    return 1 << (count.bit_length() - 1)


def query_bytes(config: IndexerConfig) -> int:
    """A row's copy of q and the weights, in the widest dtype."""
    return 4 * config.num_heads * (config.head_dim + 1)


def list_keys(visible: torch.Tensor, out: torch.Tensor) -> None:
    """The result of rows that see at most topk keys. In place, since a mask would not fit the budget."""
    column = iota(out.shape[1], out) + 1
    out.copy_(visible[: out.shape[0], None] + 1)
    out.sub_(column).clamp_(0, 1).mul_(column).sub_(1)
