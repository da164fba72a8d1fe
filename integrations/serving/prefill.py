"""The three routes of a prefill."""

import functools
from collections.abc import Iterator

import torch

from dsa_indexer import IndexerConfig
from dsa_indexer.hpu.attention import masks
from dsa_indexer.hpu.attention.fused import Tiling, Visibility, attend_fused
from dsa_indexer.hpu.attention.programs import absorb, attend_rows, project_values
from dsa_indexer.hpu.indexer.buckets import MAX_TILE_ROWS
from dsa_indexer.integrations.serving import caches, rounds
from dsa_indexer.integrations.serving.collectives import Collectives
from dsa_indexer.integrations.serving.operands import AttentionOperands, Bucket, IndexOperands, Prefill
from dsa_indexer.integrations.serving.rounds import Rounds
from dsa_indexer.integrations.serving.route import DENSE, GATHERED, MASKED, Resources, Route
from dsa_indexer.latent_format import AttentionShape

MOST_TILES = 8  # into which a small budget may cut a piece's attention, since they make one graph


def most_keys(config: IndexerConfig, bucket: Bucket) -> int:
    return min(bucket.blocks * config.block_size + bucket.width, config.max_model_len)


class PrefillRoute(Route):
    def __init__(self, resources: Resources, step: Prefill) -> None:
        self._indexer, self._shape, self._run = resources.indexer, resources.shape, resources.runner.run
        self._step, self._keys = step, most_keys(resources.indexer.config, step.bucket)

    def _write(self, attention: AttentionOperands, index: IndexOperands | None) -> None:
        self._run(caches.write, self._step.slot_mapping, attention, index, indexer=self._indexer)

    def _attend_fused(
        self, attention: AttentionOperands, table: torch.Tensor, words: torch.Tensor | None, tiling: Tiling
    ) -> torch.Tensor:
        block_size = self._indexer.config.block_size
        return self._run(
            attend_fused,
            *(attention.q, attention.latents, attention.w_uk, attention.w_uv, table),
            Visibility(self._step.context_lens, self._step.chunk_lens, words),
            shape=self._shape,
            tiling=tiling,
            block_size=block_size,
            context=self._step.bucket.blocks * block_size,
            keys=self._keys,
            platform=self._indexer.runtime.platform,
        )


class DensePrefill(PrefillRoute):
    """For steps in which no row sees more than top-k keys, so that nothing is scored."""

    name = DENSE

    def __init__(self, resources: Resources, step: Prefill, tiling: Tiling) -> None:
        super().__init__(resources, step)
        self._tiling, self._table = tiling, self._run(rounds.block_table, step, config=self._indexer.config)

    def attend(self, attention: AttentionOperands, index: IndexOperands | None) -> torch.Tensor:
        self._write(attention, index)
        return self._attend_fused(attention, self._table, None, self._tiling)


class SelectingPrefill(PrefillRoute):
    """With `collectives`, each rank selects for its share of the rows."""

    def __init__(self, resources: Resources, step: Prefill, collectives: Collectives | None, tallest: int) -> None:
        super().__init__(resources, step)
        self._collectives, config = collectives, self._indexer.config
        place = (collectives.ranks.rank, collectives.ranks.size) if collectives else (0, 1)
        self._layout = Rounds.cheapest(step.bucket, min(tallest, _most_selected_rows(resources)), *place)
        self._table, self._rounds = self._run(rounds.open_rounds, step, config=config, rounds=self._layout)
        self._most_keys = self._layout.most_keys(config)

    def selecting_rank(self, token: int) -> int | None:
        return self._layout.owner(token) if self._collectives else None

    def _select(self, index: IndexOperands, as_slots: bool) -> Iterator[torch.Tensor]:
        for (_, own_tokens, *piece), keys in zip(self._rounds, self._most_keys, strict=True):
            yield self._run(
                rounds.select_piece,
                *self._run(rounds.own_queries, index.q, index.weights, own_tokens, indexer=self._indexer),
                *(index.keys, index.scales, *piece),
                indexer=self._indexer,
                most_keys=keys,
                as_slots=as_slots,
            )


class MaskedPrefill(SelectingPrefill):
    """Fused attention over all keys, with the selection as its mask."""

    name = MASKED

    def __init__(self, resources: Resources, step: Prefill, collectives: Collectives | None, tiling: Tiling) -> None:
        super().__init__(resources, step, collectives, MAX_TILE_ROWS)
        self._tiling = tiling
        self._words: torch.Tensor | None = None

    def attend(self, attention: AttentionOperands, index: IndexOperands | None) -> torch.Tensor:
        self._write(attention, index)
        if index is not None:
            self._words = None  # freed before the next are made
            pack = functools.partial(self._run, masks.pack, keys=self._keys)
            words = self._run(_among_zeros, *map(pack, self._select(index, as_slots=False)), layout=self._layout)
            self._words = self._collectives.sum(words) if self._collectives else words
        assert self._words is not None  # a step's first layer selects
        return self._attend_fused(attention, self._table, self._words, self._tiling)


class GatheredPrefill(SelectingPrefill):
    """Each row gathers its own latents. Ranks exchange heads for rows, so that one gather serves all heads."""

    name = GATHERED

    def __init__(self, resources: Resources, step: Prefill, collectives: Collectives | None) -> None:
        super().__init__(resources, step, collectives, self.tallest(resources, collectives))
        self._absorbed = self._shape.absorbed._replace(num_heads=self._shape.num_heads * self._layout.ranks)
        self._tile_rows = resources.tile_rows(self._absorbed.num_heads, self._layout.height)
        self._slots: list[torch.Tensor] = []

    @staticmethod
    def tallest(resources: Resources, collectives: Collectives | None) -> int:
        """The most rows of a piece. Half the budget is for them to wait in, and half for a tile's work."""
        heads = resources.shape.num_heads * (collectives.ranks.size if collectives else 1)
        half, waiting, working = resources.budget // 2, resources.waiting_bytes(heads), resources.tile_bytes(heads)
        if half < working:
            raise resources.indexer.runtime.budget.too_small("attention of this geometry", 3 * working)
        return max(min(half // waiting, MOST_TILES * (half // working)), 1)

    def attend(self, attention: AttentionOperands, index: IndexOperands | None) -> torch.Tensor:
        self._write(attention, index)
        if index is not None:
            self._slots.clear()  # freed before the next are made
            self._slots += self._select(index, as_slots=True)
        parts = [
            self._attend_round(attention, each.tokens, slots)
            for each, slots in zip(self._rounds, self._slots, strict=True)
        ]
        return self._run(rounds.in_token_order, *parts, rounds=self._layout)

    def _attend_round(self, attention: AttentionOperands, tokens: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        rows = self._exchange(self._run(_absorb_rows, attention.q, attention.w_uk, tokens, ranks=self._layout.ranks))
        rows = self._run(_attend_piece, rows, attention.latents, slots, shape=self._absorbed, tile_rows=self._tile_rows)
        return self._run(_project_rows, self._exchange(rows), attention.w_uv)

    def _exchange(self, rows: torch.Tensor) -> torch.Tensor:
        return self._collectives.exchange(rows) if self._collectives else rows


def _most_selected_rows(resources: Resources) -> int:
    """A piece's own queries and results take at most a sixteenth of the budget."""
    config = resources.indexer.config
    return max(resources.budget // 16 // (4 * config.num_heads * config.head_dim + 24 * config.topk), 1)


def _among_zeros(*parts: torch.Tensor, layout: Rounds) -> torch.Tensor:
    """[requests, width, words]: this rank's rows of each round, and zeros for those of the others."""
    around = layout.rank * layout.height, (layout.ranks - 1 - layout.rank) * layout.height
    padded = (torch.nn.functional.pad(part, (0, 0, *around)) for part in parts)
    return rounds.in_token_order(*padded, rounds=layout).unflatten(0, layout.bucket[:2])


def _absorb_rows(q: torch.Tensor, w_uk: torch.Tensor, tokens: torch.Tensor, *, ranks: int) -> torch.Tensor:
    """[ranks, height, heads, latent + rope]: this rank's heads of each rank's rows."""
    return absorb(q.index_select(0, tokens), w_uk).unflatten(0, (ranks, -1))


def _attend_piece(
    q: torch.Tensor, latents: torch.Tensor, slots: torch.Tensor, *, shape: AttentionShape, tile_rows: int
) -> torch.Tensor:
    """Takes and gives [ranks, height, heads, size]: each rank's heads of this rank's rows."""
    (out,) = attend_rows(q.transpose(0, 1).flatten(1, 2), latents, slots, shape=shape, tile_rows=tile_rows)
    return out.unflatten(1, (q.shape[0], -1)).transpose(0, 1).contiguous()


def _project_rows(attended: torch.Tensor, w_uv: torch.Tensor) -> torch.Tensor:
    return project_values(attended.flatten(0, 1), w_uv)
