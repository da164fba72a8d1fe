"""The definitions of selection and attention, one row at a time. They keep no budget, and read the device."""

import torch

from dsa_indexer.backend import AttentionBackend, Backend, Call, Traits
from dsa_indexer.budget import Budget
from dsa_indexer.cache import Cache
from dsa_indexer.checks import FP8
from dsa_indexer.config import IndexerConfig
from dsa_indexer.families.candidate_blocks import candidate_blocks
from dsa_indexer.key_format import MIN_AMAX
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.planning.plan import Plan
from dsa_indexer.platforms import Platform


def quantize(config: IndexerConfig, x: torch.Tensor, fp8_max: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Values in the cache's dtype, and one FP32 scale for each vector along the last axis."""
    if not config.key_format.is_fp8 or x.dtype == FP8:
        return x.to(config.key_format.dtype), torch.ones(x.shape[:-1], device=x.device)
    scale = x.float().abs().amax(-1).clamp(min=MIN_AMAX).double() / fp8_max
    scale = (scale.log2().ceil().exp2() if config.key_format.rounds_alike_everywhere else scale).float()
    return (x.float() / scale[..., None]).clamp(-fp8_max, fp8_max).to(FP8), scale


def score(q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor, key_scales: torch.Tensor) -> torch.Tensor:
    """FP64 [keys], from q [heads, dim], weights [heads], keys [keys, dim] and key_scales [keys]."""
    return key_scales.double() * (weights.double()[:, None] * (q.double() @ keys.double().T).relu()).sum(0)


def is_forced(positions: torch.Tensor, first: int, recent: int) -> torch.Tensor:
    """Which of a row's visible positions, all given, are selected whatever they score."""
    return (positions < first) | (positions >= len(positions) - recent)


def top_positions(scores: torch.Tensor, topk: int, first: int = 0, recent: int = 0) -> torch.Tensor:
    """The best `topk` positions, ascending. Ties go to the lower position, and NaN is left out.

    The `first` and the last `recent` positions are among them, whatever they score.
    """
    positions = torch.arange(len(scores), device=scores.device)
    if len(scores) <= topk:
        return positions
    forced = is_forced(positions, first, recent)
    others = positions[~forced & ~scores.isnan()]
    ranked = others[scores[others].argsort(descending=True, stable=True)]
    return torch.cat((positions[forced], ranked))[:topk].sort().values


def top_blocks(config: IndexerConfig, scores: torch.Tensor) -> torch.Tensor:
    """A source layer's candidates, from a row's visible scores. NaN counts as -inf, and the newest block is in."""
    size, most = candidate_blocks(config)
    padded = torch.nn.functional.pad(scores, (0, -len(scores) % size), value=-torch.inf)
    return top_positions(padded.masked_fill(padded.isnan(), -torch.inf).view(-1, size).amax(1), most, recent=1)


def selected_keys(config: IndexerConfig, scores: torch.Tensor, candidates: torch.Tensor | None = None) -> torch.Tensor:
    """A row's selection, from its visible scores and, in a later layer, its list of candidate blocks."""
    positions = torch.arange(len(scores), device=scores.device)
    if candidates is not None and len(scores) > config.topk:
        positions = positions[torch.isin(positions // candidate_blocks(config).size, candidates)]
    return positions[top_positions(scores[positions], config.topk, config.first_keys, config.recent_keys)]


def attend(shape: AttentionShape, q: torch.Tensor, selected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """FP64 [heads, latent] and the log-sum-exp [heads], from q [heads, width] and a token's latents [keys, width]."""
    logits = shape.scale * q.double() @ selected.double().T
    return logits.softmax(1) @ selected[:, : shape.latent_dim].double(), logits.logsumexp(1)


class ReferenceAttention(AttentionBackend):
    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape

    def attend(
        self,
        q: torch.Tensor,
        latents: torch.Tensor,
        slots: torch.Tensor,
        out: torch.Tensor,
        lse_out: torch.Tensor | None,
    ) -> None:
        for row, own in enumerate(slots):
            selected = latents.index_select(0, own[(own >= 0) & (own < len(latents))])
            out[row], lse = attend(self._shape, q[row], self._shape.widen(selected, torch.float64))
            if lse_out is not None:
                lse_out[row] = lse


class ReferenceBackend(Backend):
    traits = Traits("reference", "plain PyTorch in FP64, one row at a time")

    def __init__(self, config: IndexerConfig, platform: Platform, budget: Budget) -> None:
        super().__init__(config, platform, budget)
        budget.hold(0)  # so that nothing is reserved for it

    def store(self, plan: Plan, k: torch.Tensor, cache: Cache) -> None:
        slots = plan.slots[: len(k)].long()
        stored = (slots >= 0) & (slots < len(cache.keys) * self.config.page_keys)
        values, scales = quantize(self.config, k[stored], self.traits.fp8_max)
        place = slots[stored] // self.config.page_keys, slots[stored] % self.config.page_keys
        cache.keys[place] = values
        if cache.scales is not None:
            cache.scales[place] = self.config.key_format.pack_scales(scales)

    def select(
        self,
        plan: Plan,
        q: torch.Tensor,
        weights: torch.Tensor,
        cache: Cache,
        out: torch.Tensor,
        scores_out: torch.Tensor | None,
    ) -> None:
        self._select(plan, Call(q, weights, out, scores_out), cache)

    def select_as_source(self, plan: Plan, call: Call, cache: Cache) -> None:
        self._select(plan, call, cache)

    def select_among(self, plan: Plan, call: Call, cache: Cache) -> None:
        self._select(plan, call, cache)

    def scores(self, plan: Plan, q: torch.Tensor, weights: torch.Tensor, cache: Cache, out: torch.Tensor) -> None:
        for row in range(len(q)):
            out[row, : plan.visible[row]] = self._score_row(plan, row, q, weights, cache)

    def to_slots(self, plan: Plan, indices: torch.Tensor, block_stride: int, out: torch.Tensor) -> None:
        requests = plan.request_ids[: len(indices), None].long()
        columns, offsets = indices.long() // self.config.page_keys, indices % self.config.page_keys
        valid = (indices >= 0) & (requests >= 0) & (columns < plan.table_blocks)
        blocks = plan.block_table[requests * valid, columns * valid]
        out.copy_(torch.where(valid & (blocks >= 0), blocks * block_stride + offsets, -1))

    def _select(self, plan: Plan, call: Call, cache: Cache) -> None:
        call.blank()
        for row in range(len(call.q)):
            scores = self._score_row(plan, row, call.q, call.weights, cache)
            best = selected_keys(self.config, scores, None if call.candidates is None else call.candidates[row])
            call.out[row, : len(best)] = best
            if call.scores_out is not None:
                call.scores_out[row, : len(best)] = scores[best]
            if call.candidates_out is not None:
                blocks = top_blocks(self.config, scores)
                call.candidates_out[row, : len(blocks)] = blocks

    def _score_row(self, plan: Plan, row: int, q: torch.Tensor, weights: torch.Tensor, cache: Cache) -> torch.Tensor:
        positions = torch.arange(int(plan.visible[row]), device=self.device)
        blocks = plan.block_table[int(plan.request_ids[row]), positions // self.config.page_keys].long()
        place = blocks.clamp(0, len(cache.keys) - 1), positions % self.config.page_keys
        unpack = self.config.key_format.unpack_scales
        key_scales = torch.ones_like(positions) if cache.scales is None else unpack(cache.scales[place])
        values, q_scales = quantize(self.config, q[row], self.traits.fp8_max)
        return score(values, weights[row].float() * q_scales, cache.keys[place], key_scales).float()
