"""Chooses each step's route from its bucket."""

import torch

from dsa_indexer import Indexer, checks
from dsa_indexer.hpu.attention import masks
from dsa_indexer.hpu.attention.fused import Tiling, choose_tiling
from dsa_indexer.hpu.attention.paged import paged_bytes
from dsa_indexer.hpu.runner import Runner, choose_runner
from dsa_indexer.integrations.serving.collectives import Collectives
from dsa_indexer.integrations.serving.decode import DecodeRoute
from dsa_indexer.integrations.serving.operands import Bucket, Decode, Prefill
from dsa_indexer.integrations.serving.prefill import DensePrefill, GatheredPrefill, MaskedPrefill, most_keys
from dsa_indexer.integrations.serving.route import DENSE, GATHERED, MASKED, Resources, Route
from dsa_indexer.latent_format import LayerShape
from dsa_indexer.sharding.ranks import LayerRanks

MIN_SAVED_PAIRS = 1 << 21  # scoring these takes about as long as a round's two exchanges


def token_bytes(topk: int, masked_keys: int, result_bytes: int) -> int:
    """What a step holds for each token beside the budget: its selection, and its result in parts and whole."""
    return 4 * max(topk, 3 * masks.word_count(masked_keys)) + 2 * result_bytes


class SparseLayer:
    """Serves all of a model's layers, so that a program compiles once for a bucket however many there are.

    Args:
        indexer: on the hpu back end, and not sharded.
        crossover: a prefill whose requests have up to this many keys is masked, and a longer one gathered.
        ranks: the tensor-parallel group, among which the heads are divided.
        min_saved_pairs: a prefill stays undivided unless each rank is spared this many query-key pairs.
        cache_dtype: that of the cached latents; by default the layer's own.
        runner: by default, programs are compiled if the indexer's are.
    """

    def __init__(
        self,
        indexer: Indexer,
        shape: LayerShape,
        crossover: int,
        ranks: LayerRanks | None = None,
        min_saved_pairs: int | None = None,
        cache_dtype: torch.dtype | None = None,
        runner: Runner | None = None,
    ) -> None:
        platform = indexer.runtime.platform
        runner = runner or choose_runner(platform, indexer.runtime.traits.makes_graphs, graph_budget=None)
        self.indexer, self.shape, self.crossover = indexer, shape, checks.integer("crossover", crossover, 0, None)
        self.cache_dtype = cache_dtype or shape.dtype
        self.collectives = Collectives(ranks, platform) if ranks is not None and ranks.size > 1 else None
        self._resources = Resources(indexer, shape, self.cache_dtype, runner)
        self._min_saved_pairs = MIN_SAVED_PAIRS if min_saved_pairs is None else min_saved_pairs
        GatheredPrefill.tallest(self._resources, self.collectives)  # refuses a budget that some step would not fit

    @property
    def held_bytes(self) -> int:
        """Beside the budget: a step's own, and the buffers that HPU graphs keep."""
        config, shape = self.indexer.config, self.shape
        masked_keys = min(self.crossover, config.max_model_len)
        each = token_bytes(config.topk, masked_keys, shape.num_heads * shape.value_dim * shape.dtype.itemsize)
        return config.max_num_batched_tokens * each + (self.collectives.held_bytes if self.collectives else 0)

    def routes(self, bucket: Bucket) -> list[str]:
        """Those that give sparse attention's result for this bucket, and fit the budget."""
        config = self.indexer.config
        if bucket.width:
            keys, fits = most_keys(config, bucket), self._tiling(bucket) is not None
        else:
            keys = min(bucket.blocks * config.block_size, config.max_model_len)
            sizes = bucket.requests, bucket.blocks, config.block_size
            fits = paged_bytes(self.shape.absorbed, *sizes, self.shape.dtype) <= self._resources.budget
        return [DENSE] * (fits and keys <= config.topk) + [MASKED] * fits + [GATHERED]

    def choose(self, bucket: Bucket) -> str:
        config, first = self.indexer.config, self.routes(bucket)[0]
        if bucket.width:
            reads_little = most_keys(config, bucket) <= self.crossover
        else:
            reads_little = bucket.blocks * config.block_size <= bucket.requests * config.topk
        return first if first == DENSE or reads_little else GATHERED

    def plan(self, step: Prefill | Decode, route: str | None = None) -> Route:
        """Once a step. `route` is one of `routes`, for a benchmark."""
        bucket = step.bucket
        route = route or self.choose(bucket)
        if isinstance(step, Decode):
            return DecodeRoute(self._resources, step, route)
        collectives = self.collectives if self._divides(bucket) else None
        if route == GATHERED:
            capturing = self.indexer.runtime.platform.is_capturing()  # which rules out an exchange
            return GatheredPrefill(self._resources, step, None if capturing else collectives)
        tiling = self._tiling(bucket)
        assert tiling is not None
        if route == DENSE:
            return DensePrefill(self._resources, step, tiling)
        return MaskedPrefill(self._resources, step, collectives, tiling)

    def _divides(self, bucket: Bucket) -> bool:
        ranks = self.collectives.ranks.size if self.collectives else 1
        saved_pairs = bucket.tokens * most_keys(self.indexer.config, bucket) * (ranks - 1) // ranks
        return saved_pairs >= self._min_saved_pairs

    def _tiling(self, bucket: Bucket) -> Tiling | None:
        keys = most_keys(self.indexer.config, bucket)
        return choose_tiling(self.shape, bucket.requests, bucket.width, keys, self._resources.budget)
