"""Multi-head latent attention over the slots that the indexer selected, in static shapes."""

import math
from collections.abc import Iterable
from numbers import Real

import torch

from dsa_indexer import checks, dispatch
from dsa_indexer.config import INTEGER_LIMITS, IndexerConfig, budget_bytes
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.indexer.buckets import MAX_TILE_ROWS, usable_bytes
from dsa_indexer.hpu.indexer.programs import Tensors
from dsa_indexer.hpu.opaque import Opaque
from dsa_indexer.hpu.runner import Runner, choose_runner
from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import iota, own_copy

DTYPES = (torch.bfloat16, torch.float32)


class SparseAttention:
    """Attends each token to its own slots of a latent cache, in prefill and decode alike. All layers share one.

    Work follows tokens times `topk`, whatever the context. In a caller's compiled graph a call is one node.

    Args:
        scale: multiplies the logits.
        max_scratch_mb: bounds a call's temporaries, its result aside. The default is the indexer's.
        compile: whether to compile its program; by default it does on Gaudi alone. In lazy mode it captures no HPU
            graph of its own, so that a caller can.
    """

    def __init__(
        self,
        *,
        num_heads: int,
        latent_dim: int,
        rope_dim: int,
        topk: int,
        max_num_batched_tokens: int,
        scale: float,
        device: str | torch.device,
        max_scratch_mb: float | None = None,
        compile: bool | None = None,
    ) -> None:
        self.num_heads = checks.integer("num_heads", num_heads, 1)
        self.latent_dim = checks.integer("latent_dim", latent_dim, 1)
        self.rope_dim = checks.integer("rope_dim", rope_dim, 0)
        self.topk = checks.integer("topk", topk, 1)
        self.max_num_batched_tokens = checks.integer(
            "max_num_batched_tokens", max_num_batched_tokens, *INTEGER_LIMITS["max_num_batched_tokens"]
        )
        if isinstance(scale, bool) or not isinstance(scale, Real):
            raise TypeError(f"scale must be a number, got {scale!r}")
        if not 0 < float(scale) < math.inf:
            raise ValueError(f"scale must be above 0 and finite, got {scale}")
        checks.choice("compile", compile, (None, True, False))
        self.scale: float = float(scale)
        self.device: torch.device = dispatch.choose_device(device)[0]
        budget = budget_bytes(IndexerConfig(max_scratch_mb=max_scratch_mb))
        self._tallest: dict[torch.dtype, int] = {dtype: self._most_rows(budget, dtype) for dtype in DTYPES}
        self._runner: Runner = choose_runner(self.device, compile, graph_budget=None)
        self._opaque: Opaque = Opaque(self._attend)

    def __call__(
        self, q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """[tokens, heads, latent], from q [tokens, heads, latent + rope] and cache [slots, latent + rope].

        `slots` is int32 [tokens, topk], with -1 in any unused place. A row with no slot gives zeros.
        """
        self._check_cache(cache)
        checks.tensor("q", q, ("tokens", self.num_heads, cache.shape[1]), (cache.dtype,), self.device)
        checks.tensor("slots", slots, (q.shape[0], self.topk), (torch.int32,), self.device)
        shape = q.shape[0], self.num_heads, self.latent_dim
        if out is None:
            return self._opaque(shape, q.dtype, (q, cache, slots))
        checks.tensor("out", out, shape, (q.dtype,), self.device)
        self._opaque.into(out, (q, cache, slots))
        return out

    def warm_up(self, cache: torch.Tensor, token_totals: Iterable[int] = ()) -> None:
        """After this, no call with a cache like this one compiles the program.

        On Gaudi the copies in and out of a tile compile for each number of tokens. They are warmed for powers of two,
        `max_num_batched_tokens` and `token_totals`.
        """
        self._check_cache(cache)
        most = self.max_num_batched_tokens
        totals = {checks.integer("token_totals", total, 1) for total in token_totals}
        totals |= {min(1 << power, most) for power in range(pow2_ceil(most).bit_length())}
        if not gaudi.drives(self.device):
            totals = {min(total, self._tallest[cache.dtype]) for total in totals}
        for tokens in sorted(totals):
            q = torch.zeros((tokens, self.num_heads, cache.shape[1]), dtype=cache.dtype, device=self.device)
            self(q, cache, torch.full((tokens, self.topk), -1, dtype=torch.int32, device=self.device))

    def _check_cache(self, cache: torch.Tensor) -> None:
        checks.tensor("cache", cache, ("slots", self.latent_dim + self.rope_dim), DTYPES, self.device)
        if cache.shape[0] == 0:
            raise ValueError("cache must have at least one slot, got 0")

    def _most_rows(self, budget: int, dtype: torch.dtype) -> int:
        """The tallest tile that fits when no operator is fused: a power of two."""
        width = self.latent_dim + self.rope_dim
        gathered = self.topk * (width * dtype.itemsize + 24)
        per_head = 8 * self.topk + width * (3 * dtype.itemsize + 4)  # logits and weights; queries and results
        row_bytes = gathered + self.num_heads * per_head + 64
        if row_bytes > usable_bytes(budget):
            needed_mb = math.ceil(row_bytes * 4 / 3 / 2**20 * 100) / 100
            raise ValueError(
                f"max_scratch_mb must be at least {needed_mb} for attention of this geometry, got {budget / 2**20:g}"
            )
        return min(1 << (usable_bytes(budget) // row_bytes).bit_length() - 1, MAX_TILE_ROWS)

    def _attend(self, out: torch.Tensor, tensors: Tensors) -> None:
        q, cache, slots = tensors
        tokens, tallest = q.shape[0], self._tallest[q.dtype]
        self._runner.flush()
        if 0 < tokens <= tallest and tokens == pow2_ceil(tokens):  # a decode batch, as a rule
            out.copy_(self._tile(own_copy(q, q.dtype), cache, own_copy(slots)))
        else:
            # As a constant, each offset would need its own graph. Spare places repeat the last token.
            first = torch.zeros(1, dtype=torch.int32, device=self.device)
            for done in range(0, tokens, tallest):
                rows = min(pow2_ceil(tokens - done), tallest)
                index = (first + iota(rows, first)).clamp(max=tokens - 1)
                first = first + rows
                out.index_copy_(
                    0, index.long(), self._tile(q.index_select(0, index), cache, slots.index_select(0, index))
                )
                self._runner.flush()
        self._runner.flush()

    def _tile(self, q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        return self._runner.run(attend_tile, q, cache, slots, latent_dim=self.latent_dim, scale=self.scale)[0]


def attend_tile(q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, *, latent_dim: int, scale: float) -> Tensors:
    unused, highest = slots < 0, slots.amax(1, keepdim=True)
    # Zero times NaN is NaN, so an unused place reads a token that its row selected anyway.
    read = torch.where(unused, highest, slots).clamp(0, cache.shape[0] - 1)
    latents = cache.index_select(0, read.view(-1)).view(*slots.shape, -1)
    weights = (
        torch.bmm(q, latents.transpose(1, 2))
        .float()
        .mul_(scale)
        .masked_fill_(unused[:, None, :], -torch.inf)
        .softmax(2)
        .to(q.dtype)
    )
    # The rotary part is dropped afterwards, since slicing it off the latents would copy them.
    return (torch.bmm(weights, latents)[..., :latent_dim].masked_fill((highest < 0)[..., None], 0),)
