"""An estimate of a card's memory under the plugin, divided as vllm-gaudi's worker and ours divide it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dsa_indexer import IndexerConfig
from dsa_indexer.budget import BUDGET_VARIABLE, DEFAULT_BUDGET_MB, MAX_BUDGET_MB
from dsa_indexer.integrations.serving.collectives import BUFFER_SIZES
from dsa_indexer.integrations.serving.layer import token_bytes
from dsa_indexer.integrations.serving.settings import CROSSOVER, whole_number
from dsa_indexer.scripts.launcher.model_sizes import BF16_BYTES, ModelSizes, Split, read_sizes
from dsa_indexer.scripts.launcher.settings import Settings
from dsa_indexer.scripts.launcher.variables import DEFAULT_GRAPH_SHARE, GRAPH_SHARE, Variables

FP8_METHODS = ("fp8", "inc")


class Stage(NamedTuple):
    """One card of a pipeline stage, in bytes."""

    weights: int
    block: int
    """A block's latents and keys, in all the stage's layers."""


class Estimate(NamedTuple):
    """In bytes, for the card that holds the fewest blocks."""

    card: int
    weights: int
    scratch: int
    graphs: int
    unclaimed: int
    """What `-u` leaves. The server sets nothing else aside for activations."""
    caches: int
    block: int
    blocks: int
    """How many of them the caches hold."""


class Demand(NamedTuple):
    """What a launch asks of a card, whatever its chip."""

    stages: list[Stage]
    scratch: int
    memory_share: float
    graph_share: float

    def on(self, card: int) -> Estimate:
        estimates = (self._stage_on(stage, card) for stage in self.stages)
        return min(estimates, key=lambda estimate: (estimate.blocks, -estimate.weights))

    def _stage_on(self, stage: Stage, card: int) -> Estimate:
        free = max(card - stage.weights, 0)
        usable = int(free * self.memory_share)
        graphs = int(usable * self.graph_share)
        caches = max(usable - graphs - self.scratch, 0)
        blocks = max(caches // stage.block - 1, 0)  # one takes the padding
        return Estimate(card, stage.weights, self.scratch, graphs, free - usable, caches, stage.block, blocks)


def launch_demand(
    config: Mapping[str, Any], settings: Settings, variables: Variables, stage_layers: Sequence[int]
) -> Demand | None:
    """None if the config does not give the weights' size."""
    sizes, linear_bytes = read_sizes(config), _linear_bytes(config, settings)
    if sizes is None or linear_bytes is None:
        return None
    indexer = IndexerConfig.from_model(config, block_size=settings.block_size)
    split = Split(settings.tensor_parallel, settings.data_parallel, linear_bytes)
    latent_bytes = 1 if settings.cache_dtype == "fp8_inc" else BF16_BYTES
    edges = [0, *itertools.accumulate(stage_layers)]
    edges[-1] += (settings.drafter or "").endswith("mtp")
    stages = []
    for layers in itertools.starmap(range, itertools.pairwise(edges)):
        latents = len(layers) * settings.block_size * sizes.latent_row * latent_bytes
        keys = len(set(layers) - sizes.sharing_layers) * indexer.page_bytes
        stages.append(Stage(sizes.card_bytes(layers, split), latents + keys))
    has_graphs = not settings.extra.switch("--enforce-eager")
    graph_share = variables.number(GRAPH_SHARE, DEFAULT_GRAPH_SHARE, 1) if has_graphs else 0
    return Demand(stages, _scratch(sizes, indexer.topk, settings, variables), settings.memory_share, graph_share)


def _linear_bytes(config: Mapping[str, Any], settings: Settings) -> int | None:
    stored = config.get("quantization_config")
    methods = {settings.extra.value("--quantization"), None if "float" in settings.dtype else settings.dtype} - {None}
    if stored:
        methods.add(str(stored.get("quant_method")) if isinstance(stored, Mapping) else "unknown")
    if not methods:
        return BF16_BYTES
    return 1 if methods <= set(FP8_METHODS) else None


def _scratch(sizes: ModelSizes, topk: int, settings: Settings, variables: Variables) -> int:
    """The budget and `SparseLayer.held_bytes`. A crossover that the worker chooses is taken to need no wider mask."""
    budget = variables.number(BUDGET_VARIABLE, DEFAULT_BUDGET_MB, MAX_BUDGET_MB)
    masked = min(whole_number(CROSSOVER, variables.merged) or 0, settings.max_model_len)
    result = sizes.num_attention_heads // settings.tensor_parallel * sizes.v_head_dim * BF16_BYTES
    buffers = 4 * sum(BUFFER_SIZES) if settings.tensor_parallel > 1 and variables.is_lazy else 0
    return int(budget * 2**20) + settings.step_tokens * token_bytes(topk, masked, result) + buffers
