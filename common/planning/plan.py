"""A step reduced to rows: for each query token, whose block table it reads and how many keys it sees."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch


class Rows(NamedTuple):
    """One int32 per token."""

    request_ids: torch.Tensor
    visible: torch.Tensor
    slots: torch.Tensor
    decoding: torch.Tensor  # 1 where the token's request counts as decoding


class HostStep(NamedTuple):
    """A step whose lengths the host knows: one entry per request."""

    first_rows: np.ndarray
    query_lens: np.ndarray
    seq_lens: np.ndarray

    @property
    def tokens(self) -> int:
        return self.first_rows.item(-1) + self.query_lens.item(-1) if self.query_lens.size else 0

    @property
    def scheduled_seq_lens(self) -> np.ndarray:
        """0 for a request without tokens."""
        whole = np.count_nonzero(self.query_lens) == self.query_lens.size
        return self.seq_lens if whole else self.seq_lens * (self.query_lens > 0)


class DeviceStep(NamedTuple):
    """A step known by its static bounds."""

    query_start_loc: torch.Tensor
    num_tokens: int
    max_query_len: int
    max_keys: int


class BlockStep(NamedTuple):
    """A decode step, one token a request, over a flat list of blocks."""

    blocks: torch.Tensor
    owners: torch.Tensor  # each block's request, or -1
    entries: torch.Tensor  # [requests, table width]: where in the list each of a request's blocks stands
    visible: torch.Tensor
    max_keys: int


Step = HostStep | DeviceStep | BlockStep


class Exchange:
    """How a way of sharding divides a host plan's work. Each has a subclass of its own."""


class Schedule(NamedTuple):
    """A back end's work for one step."""

    launches: Any = ()  # host values, which fix every shape
    tensors: tuple[torch.Tensor, ...] = ()  # values that a replay may change


class HighestUsed(NamedTuple):
    """What a step addresses, as far as the host knows; the cache it meets must hold that much."""

    block: int = -1
    slot: int = -1


@dataclass(frozen=True, eq=False)
class Plan:
    """One step's work, for every layer. Made by an `Indexer`; `token_indices` and the properties are public."""

    owner: str
    kind: str  # "host", "device", "blocks" or "slots"
    min_tokens: int  # rows that k, q and weights must have
    max_query_len: int
    max_keys: int
    rows: Rows
    block_table: torch.Tensor  # contiguous, and the plan's own
    table_blocks: torch.Tensor  # int32 [1]: how many of its columns came from the caller
    schedule: Schedule
    highest: HighestUsed
    seen_tokens: torch.Tensor | None = None  # each row's position plus one, where `visible` does not tell enough
    token_indices: torch.Tensor | None = None
    """Where ranks hold different tokens, int32 [padded_tokens]: which of the step's each row is, or -1."""
    exchange: Exchange | None = None  # a sharded host plan's work
    parts: tuple["Plan", ...] = ()  # a sharded device plan's

    @property
    def padded_tokens(self) -> int:
        """The number of rows to pad activations to."""
        return self.rows.visible.shape[0]

    @property
    def request_ids(self) -> torch.Tensor:
        """int32 [padded_tokens]: each token's request, or -1 for padding."""
        return self.rows.request_ids

    @property
    def visible(self) -> torch.Tensor:
        """int32 [padded_tokens]: how many keys each token sees."""
        return self.rows.visible

    @property
    def slots(self) -> torch.Tensor:
        """int32 [padded_tokens]: where `store` puts each token's key, or -1."""
        return self.rows.slots

    def undivided(self) -> "Plan":
        """For `shard="rows"`: the same step, which this rank selects alone. Other ranks may have other rows."""
        return replace(self, exchange=None, parts=())


def refresh(old: Plan, new: Plan) -> Plan:
    """Copies `new` into the memory of `old`, which captured graphs go on reading."""
    if not isinstance(old, Plan):
        raise TypeError(f"out must be a Plan, got {type(old).__name__}")
    if old.owner != new.owner:
        raise ValueError(f"out must come from {new.owner}, got a plan from {old.owner}")
    if _bounds(old) != _bounds(new):
        raise ValueError(f"out must have the same bounds, {_bounds(new)}, got {_bounds(old)}")
    for target, source in zip(_tensors(old), _tensors(new), strict=True):
        target.copy_(source)
    return old


def _bounds(plan: Plan) -> dict[str, Any]:
    return {
        "kind": plan.kind,
        "tokens": plan.padded_tokens,
        "max_query_len": plan.max_query_len,
        "keys": plan.max_keys,
        "block_table": tuple(plan.block_table.shape),
    }


def _tensors(plan: Plan) -> tuple[torch.Tensor, ...]:
    parts = (tensor for part in plan.parts for tensor in _own_tensors(part))
    return (plan.block_table, *_own_tensors(plan), *parts)


def _own_tensors(plan: Plan) -> tuple[torch.Tensor, ...]:
    seen = () if plan.seen_tokens is None else (plan.seen_tokens,)
    return (*plan.rows, *seen, *plan.schedule.tensors)
