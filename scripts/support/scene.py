"""Seeded requests in a paged cache, for checks and benchmarks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsa_indexer import Cache, Indexer, Plan, reference
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.verify import Keys, require

PLAN_KINDS = ("host", "device", "blocks")
JUNK_BLOCKS = (-1, 2**31 - 1, -(2**31))
LONG_ROW = 1024


class SharedBlocks(NamedTuple):
    """In columns `first` to `stop` of the block table, all these requests hold the first one's blocks."""

    requests: Sequence[int]
    stop: int
    first: int = 0


class Scene:
    """Requests of the given lengths, in shuffled blocks. Table entries past a request's last block hold junk.

    Args:
        shared: applied in order, and in each only as far as a request has blocks.
    """

    def __init__(
        self,
        indexer: Indexer,
        seq_lens: Sequence[int],
        seed: int = 0,
        cache: Cache | None = None,
        shared: Sequence[SharedBlocks] = (),
    ) -> None:
        self.indexer, self.config, self.seq_lens = indexer, indexer.config, list(seq_lens)
        self._random, self._shares_blocks = torch.Generator().manual_seed(seed), bool(shared)
        counts = [ceil_div(length, self.config.block_size) for length in seq_lens]
        distinct, numbers = _numbered_blocks(counts, shared).unique(return_inverse=True)
        self.cache = cache or indexer.new_cache(len(distinct) + 1)
        self.table = torch.tensor(JUNK_BLOCKS, dtype=torch.int32).repeat(len(counts), max(counts) // 3 + 1)
        blocks = torch.randperm(self.cache.num_blocks, generator=self._random)[numbers]
        for request, own in enumerate(blocks.split(counts)):
            self.table[request, : len(own)] = own
        self.keys: list[Keys] = []

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, generator=self._random).to(dtype).to(self.indexer.device)

    def queries(self, rows: int, dtype: torch.dtype = torch.bfloat16) -> tuple[torch.Tensor, torch.Tensor]:
        heads = self.config.num_heads
        return self.random(rows, heads, self.config.head_dim, dtype=dtype), self.random(
            rows, heads, dtype=torch.float32
        )

    def fill(self, ks: Sequence[torch.Tensor] | None = None) -> "Scene":
        """Stores each request's keys, random unless given, by chunked prefill."""
        ratio, step = self.config.compress_ratio, self.config.max_num_batched_tokens
        for request, length in enumerate(self.seq_lens):
            k = self.random(length, self.config.head_dim) if ks is None else ks[request].to(self.indexer.device)
            for first in range(0, length, step):
                chunk = k[first : first + step]
                plan = self.indexer.plan([len(chunk)], [first + len(chunk)], self.table[request : request + 1])
                self.indexer.store(plan, chunk, self.cache)
            self.keys.append(self._expected_keys(request, k.cpu()[ratio - 1 :: ratio]))
        return self.read_keys() if self._shares_blocks else self  # a shared block holds its last writer's keys

    def read_keys(self) -> "Scene":
        """Takes whatever the cache holds in each request's blocks as its keys."""
        self.keys = [self.stored_keys(request) for request in range(len(self.seq_lens))]
        return self

    def stored_keys(self, request: int, device: torch.device = verify.HOST) -> Keys:
        count = self.seq_lens[request] // self.config.compress_ratio
        return verify.stored_keys(self.cache, self.table[request], count, device, self.config.key_format)

    def _expected_keys(self, request: int, k: torch.Tensor) -> Keys:
        expected = verify.quantized_keys(self.indexer, k)
        if self.config.key_format.rounds_alike_everywhere or not len(k):
            return expected
        stored = verify.stored_keys(self.cache, self.table[request], len(k))
        scaled = k.float() / expected.scales[:, None]
        slack = (stored.values.float() - scaled).abs() - (expected.values.float() - scaled).abs()
        require(torch.allclose(stored.scales, expected.scales, 1e-5, 0), "the stored scales are not the reference's")
        require((slack <= 1e-5 * scaled.abs()).all(), "the stored keys are not rounded to nearest")
        return stored

    def on_device(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.indexer.device)

    def plan(self, kind: str, query_lens: Sequence[int], spare: int = 0) -> Plan:
        """A step over each request's last `query_lens` tokens, padded by `spare` rows. It stores nothing new."""
        tokens = sum(query_lens) + spare
        if kind == "host":
            return self.indexer.plan(query_lens, self.seq_lens, self.table, tokens if spare else None)
        if kind == "device":
            return self.indexer.plan_from_device(
                self.on_device([0, *itertools.accumulate(query_lens)]),
                self.on_device(self.seq_lens),
                self.table.to(self.indexer.device),
                num_tokens=max(tokens, 1),
                max_query_len=max(*query_lens, 1),
                max_seq_len=max(*self.seq_lens, 1),
            )
        size = self.config.block_size
        listed = [
            (int(self.table[request, block]), row, min(size, seen - block * size))
            for row, (request, seen) in enumerate(self.rows(query_lens))
            for block in range(ceil_div(seen, size))
        ]
        listed += [(self.cache.num_blocks, -1, 1)] * (spare + 1)  # vllm-gaudi's padding
        blocks, groups, usage = map(self.on_device, zip(*listed, strict=True))
        return self.indexer.plan_from_blocks(blocks, groups, usage, self.on_device([-1] * max(tokens, 1)))

    def rows(self, query_lens: Sequence[int]) -> list[tuple[int, int]]:
        """Each row's request and the tokens it sees, worked out apart from any plan."""
        return [
            (request, max(length - count + offset + 1, 0))
            for request, (count, length) in enumerate(zip(query_lens, self.seq_lens, strict=True))
            for offset in range(count)
        ]

    def check_step(
        self, kind: str, query_lens: Sequence[int], spare: int = 0, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        plan = self.plan(kind, query_lens, spare)
        q, weights = self.queries(plan.padded_tokens, dtype)
        self.check(plan, query_lens, q, weights, self.indexer.select(plan, q, weights, self.cache))

    def check(
        self, plan: Plan, query_lens: Sequence[int], q: torch.Tensor, weights: torch.Tensor, indices: torch.Tensor
    ) -> None:
        """Every row must be exactly the top k of `scores` and map to its own slots; some are held against FP64."""
        scores = self.indexer.scores(plan, q, weights, self.cache).cpu()
        slots, indices = self.indexer.to_slots(plan, indices).cpu(), indices.cpu()
        if indices.ndim == 2:
            self._check_rows(self.rows(query_lens), q, weights, scores, indices, slots)
            return
        groups = indices.shape[1]
        for group, (own_q, own_weights) in enumerate(zip(q.chunk(groups, 1), weights.chunk(groups, 1), strict=True)):
            results = (tensor[:, group] for tensor in (scores, indices, slots))
            self._check_rows(self.rows(query_lens), own_q, own_weights, *results)

    def _check_rows(
        self,
        rows: list[tuple[int, int]],
        q: torch.Tensor,
        weights: torch.Tensor,
        scores: torch.Tensor,
        indices: torch.Tensor,
        slots: torch.Tensor,
    ) -> None:
        page_keys = self.config.page_keys
        require((indices[len(rows) :] == -1).all() and (slots[len(rows) :] == -1).all(), "padding rows must be -1")
        require((scores[len(rows) :] == -torch.inf).all(), "padding rows must score -inf")
        for row, (request, seen) in enumerate(rows):
            visible = verify.visible_keys(self.config, seen)
            require((scores[row, visible:] == -torch.inf).all(), f"row {row} has scores past its {visible} keys")
            best = reference.selected_keys(self.config, scores[row, :visible])
            require_row(indices[row], best.tolist(), f"row {row} of {visible} keys")
            own_slots = self.table[request, best // page_keys] * page_keys + best % page_keys
            require_row(slots[row], own_slots.tolist(), f"the slots of row {row}")
            if visible and (row % max(len(rows) // 8, 1) == 0 or row == len(rows) - 1):
                self._check_accuracy(scores[row, :visible], q[row], weights[row], self.keys[request].first(visible))

    def _check_accuracy(self, scores: torch.Tensor, q: torch.Tensor, weights: torch.Tensor, keys: Keys) -> None:
        expected, allowed = verify.true_scores(self.indexer, q, weights, keys)
        if len(scores) >= LONG_ROW:
            allowed = allowed.clamp(max=verify.RANDOM_ROW_TOLERANCE * expected.abs().max())
        wrong = (~((scores - expected).abs() <= allowed)).nonzero().flatten().tolist()
        if wrong:
            key = wrong[0]
            raise verify.Mismatch(
                f"{len(wrong)} of {len(scores)} scores are off; key {key} scores {scores[key]:.7g}, "
                f"not {expected[key]:.7g} within {allowed[key]:.3g}"
            )


def _numbered_blocks(counts: list[int], shared: Sequence[SharedBlocks]) -> torch.Tensor:
    """A number for each block of each request, back to back. Shared blocks have equal numbers."""
    numbers = torch.arange(sum(counts))
    by_request = numbers.split(counts)
    for (leader, *followers), stop, first in shared:
        for request in followers:
            columns = slice(first, min(stop, counts[leader], counts[request]))
            by_request[request][columns] = by_request[leader][columns]
    return numbers


def require_row(row: torch.Tensor, expected: Sequence[int], what: str) -> None:
    """`row` must be `expected`, then -1."""
    got = row.tolist()
    wanted = [*expected, *[-1] * (len(got) - len(expected))]
    if got != wanted:
        column = next((index for index, pair in enumerate(zip(got, wanted, strict=False)) if pair[0] != pair[1]), 0)
        raise verify.Mismatch(
            f"{what}: from column {column}, expected {wanted[column : column + 6]}, got {got[column : column + 6]}"
        )
