"""One step of vLLM's scheduler, as much of it as a plan needs. Nothing here imports vLLM."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dsa_indexer import Indexer, Plan
from dsa_indexer.config import decode_tokens
from dsa_indexer.planning.host import upload_all

Plans = dict[Any, Any]
"""Lasts for one forward pass. A step's metadata may last longer: drafts rewrite it in place."""


@dataclass(frozen=True, eq=False)
class Step:
    """The tensors are vLLM's own buffers, which it rewrites for each replay of a graph."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor | None
    num_tokens: int
    max_query_len: int
    max_seq_len: int
    host_starts: np.ndarray
    host_seq_lens: np.ndarray | None
    """None under speculation, where only the device knows which drafts were accepted."""
    share: "Share | None" = None
    is_share: bool = False
    cut: "Cut | None" = None

    @classmethod
    def of(cls, common: Any, speculating: bool) -> "Step":
        """From vLLM's `CommonAttentionMetadata`."""
        requests, lengths = common.num_reqs, common.seq_lens_cpu_upper_bound
        return cls(
            query_start_loc=common.query_start_loc[: requests + 1],
            seq_lens=common.seq_lens[:requests],
            block_table=common.block_table_tensor,
            slot_mapping=common.slot_mapping,
            num_tokens=common.num_actual_tokens,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            host_starts=common.query_start_loc_cpu.numpy()[: requests + 1].copy(),
            host_seq_lens=None if speculating or lengths is None else lengths.numpy()[:requests].copy(),
        )

    def plan(self, indexer: Indexer, replayed: bool) -> Plan:
        """A plan that is `replayed` belongs to a graph, and must hold for any lengths."""
        plan = self._plan(indexer, replayed)
        # The other ranks have other rows, so a share must not be divided among them again.
        return plan.undivided() if self.is_share else plan

    def _plan(self, indexer: Indexer, replayed: bool) -> Plan:
        config = indexer.config
        if not replayed and self.host_seq_lens is not None and self.max_seq_len <= config.max_model_len:
            query_lens = np.diff(self.host_starts)
            return indexer.plan(query_lens, self.host_seq_lens, self.block_table, self.num_tokens, self.slot_mapping)
        # vLLM may shorten the model length to fit its cache. With sharded keys, a block covers a turn of every rank.
        block_tokens = config.block_size * indexer.runtime.key_shard.ranks
        longest = min(config.max_model_len, self.block_table.shape[1] * block_tokens)
        return indexer.plan_from_device(
            self.query_start_loc,
            self.seq_lens,
            self.block_table,
            num_tokens=self.num_tokens,
            max_query_len=max(self.max_query_len, decode_tokens(config)),
            max_seq_len=longest if replayed else min(max(self.max_seq_len, 1), longest),
            slot_mapping=self.slot_mapping,
        )

    def shared_out(self, decode_rows: int, own_rows: np.ndarray) -> "Step":
        """The step under vLLM's ShardQ: a tensor-parallel rank selects for every decode, then for its own prefill rows.

        `own_rows` ascend, and count from the first prefill row. Each run of them becomes a request of its own.
        """
        rows = own_rows + decode_rows
        owners = np.searchsorted(self.host_starts, rows, side="right") - 1
        run_ends = np.flatnonzero(np.append((np.diff(rows) > 1) | (np.diff(owners) > 0), True))
        decodes = int(np.searchsorted(self.host_starts, decode_rows))
        requests = np.append(np.arange(decodes), owners[run_ends])
        later_tokens = np.append(np.zeros(decodes, int), self.host_starts[owners[run_ends] + 1] - rows[run_ends] - 1)
        stops = decode_rows + run_ends + 1
        arrays = np.append(np.arange(decode_rows), rows), requests, later_tokens, stops
        gather, device_requests, device_later, device_stops = upload_all(
            [array.astype(np.int32) for array in arrays], self.seq_lens.device
        )
        own = replace(
            self,
            # Drafts may be trimmed on the device, so the decodes' boundaries are read there.
            query_start_loc=torch.cat((self.query_start_loc[: decodes + 1], device_stops)),
            seq_lens=self.seq_lens.index_select(0, device_requests) - device_later,
            block_table=self.block_table.index_select(0, device_requests),
            slot_mapping=None,
            num_tokens=len(gather),
            host_starts=np.append(self.host_starts[: decodes + 1], stops),
            host_seq_lens=None if self.host_seq_lens is None else self.host_seq_lens[requests] - later_tokens,
            is_share=True,
        )
        return replace(self, share=Share(gather, own))

    def cut_up(self, common: Any, decodes: int, key_ranks: int) -> "Step":
        """The step under prefill and decode context parallelism: the decodes of all ranks, then this rank's pieces.

        Whatever decides a collective must be the same on every rank, which the lengths of its pieces are not.
        """
        bounds, requests = common.seq_lens_cpu_upper_bound.numpy(), len(self.seq_lens)
        # A dummy batch is not cut, and may lack both.
        owners = np.arange(requests) if common.req_idx is None else common.req_idx[:requests]
        largest_shard = common.dcp_local_seq_lens_cpu_upper_bound
        most_tokens = bounds if largest_shard is None else largest_shard.numpy() * key_ranks
        edges = [decodes, *(np.flatnonzero(np.diff(owners[decodes:])) + decodes + 1).tolist(), requests]
        prefills = tuple(
            CutRequest(
                slice(*self.host_starts[[first, stop]]), self._part(first, stop, bounds), int(most_tokens[first])
            )
            for first, stop in itertools.pairwise(edges)
            if self.host_starts[first] < self.host_starts[stop]
        )
        return replace(self, cut=Cut(self._part(0, decodes, bounds), prefills))

    def _part(self, first: int, stop: int, length_bounds: np.ndarray) -> "Step":
        first_row = int(self.host_starts[first])
        starts = self.host_starts[first : stop + 1] - first_row
        return Step(
            query_start_loc=self.query_start_loc[first : stop + 1] - first_row,
            seq_lens=self.seq_lens[first:stop],
            block_table=self.block_table[first:stop],
            slot_mapping=None,
            num_tokens=int(starts[-1]),
            max_query_len=int(np.diff(starts).max(initial=0)),
            max_seq_len=int(length_bounds[first:stop].max(initial=0)),
            host_starts=starts,
            host_seq_lens=None if self.host_seq_lens is None else self.host_seq_lens[first:stop],
        )


class Share(NamedTuple):
    """The rows that this rank selects for. Their results go to the top of the index buffer, in this order."""

    rows: torch.Tensor
    step: Step


class CutRequest(NamedTuple):
    rows: slice
    pieces: Step
    most_tokens: int
    """A bound on the whole request's length, the same on every rank."""


class Cut(NamedTuple):
    decodes: Step
    prefills: tuple[CutRequest, ...]
