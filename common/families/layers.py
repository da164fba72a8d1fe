"""Reads from a model's config which layers run an indexer, and which reuse another's indices."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dsa_indexer import checks
from dsa_indexer.families.model_config import (
    PRESETS,
    REGION_DEFAULTS,
    Model,
    integers,
    model_fields,
    read_config,
    v4_ratio,
)

MAX_LAYERS = 1 << 16
FAMILIES = (*(preset["model_type"] for preset in PRESETS.values()), "glm5_next_text")
UNINDEXED_LAYER_TYPES = ("linear_attention", "sliding_attention")


class SparseLayer(NamedTuple):
    """A layer whose attention reads indices."""

    compress_ratio: int
    indices_from: int
    """The layer that selects them: itself, unless it shares an earlier one's."""
    keys_from: int
    """The layer whose cache that selection reads."""


def sparse_layers(model: Model) -> dict[int, SparseLayer]:
    """By layer number, for a model folder, a config.json, its parsed contents or a Hugging Face id."""
    config, source = read_config(model)
    family = config.get("model_type")
    if family is not None and (family not in FAMILIES or config.get("sparse_config") is not None):
        model_fields(model)  # refuses a model without an indexer
    count = checks.integer(f"num_hidden_layers of {source}", config.get("num_hidden_layers"), 1, MAX_LAYERS)
    ratios = _ratios(config, count, source)
    selecting = integers(config, "index_source_layer_ids", source) or _unshared(config, count, source)
    selecting = [layer for layer in selecting if layer in ratios]
    caching = integers(config, "kv_source_layer_ids", source) or selecting

    def latest(candidates: list[int], layer: int, what: str) -> int:
        if not any(other <= layer for other in candidates):
            raise ValueError(f"layer {layer} of {source} shares {what}, but no earlier layer has any")
        return max(other for other in candidates if other <= layer)

    sources = {layer: latest(selecting, layer, "indices") for layer in ratios}
    return {layer: SparseLayer(ratios[layer], own, latest(caching, own, "keys")) for layer, own in sources.items()}


def _ratios(config: Mapping[str, Any], count: int, source: str) -> dict[int, int]:
    """Of the layers that attend sparsely."""
    family, given = config.get("model_type"), integers(config, "compress_ratios", source)[:count]
    if given and (len(given) < count or min(given) < 0):
        raise ValueError(f"compress_ratios of {source} must be 0 or more for each of {count} layers, got {given}")
    types = config.get("layer_types")
    if types is not None and (not isinstance(types, list) or len(types) < count):
        raise ValueError(f"layer_types of {source} must list at least {count} layers, got {types!r}")
    if family == "deepseek_v4":
        ratio = v4_ratio(config)
        if types is not None:
            return {layer: ratio for layer in range(count) if types[layer] == "compressed_sparse_attention"}
        if given:
            return {layer: ratio for layer, own in enumerate(given) if own == ratio}
        return dict.fromkeys(range(3, count, 2), ratio)  # transformers' default
    if given:
        return {layer: ratio for layer, ratio in enumerate(given) if ratio}
    regions, ratio = config.get("sparse_config"), config.get("index_kpool") or 1
    if isinstance(regions, Mapping):
        ratio = regions.get("region_block_size") or REGION_DEFAULTS["region_block_size"]
    if types is None and family in ("glm5_next", "glm5_next_text"):
        return dict.fromkeys(range(3, count, 4), ratio)  # transformers' default
    return {layer: ratio for layer in range(count) if types is None or types[layer] not in UNINDEXED_LAYER_TYPES}


def _unshared(config: Mapping[str, Any], count: int, source: str) -> list[int]:
    """By the first of three ways to say so that the config uses."""
    types, pattern = config.get("indexer_types"), config.get("index_topk_pattern")
    if types is not None:
        if not isinstance(types, list) or len(types) != count or any(each not in ("full", "shared") for each in types):
            raise ValueError(
                f"indexer_types of {source} must be 'full' or 'shared' for each of {count} layers, got {types!r}"
            )
        return [layer for layer in range(count) if types[layer] == "full"]
    if pattern is not None:
        if not isinstance(pattern, (str, list)) or any(each not in ("F", "S", "full", "shared") for each in pattern):
            raise ValueError(f"index_topk_pattern of {source} must have an F or S for each layer, got {pattern!r}")
        return [layer for layer in range(count) if layer >= len(pattern) or pattern[layer] in ("F", "full")]
    given = {key: value for key, value in config.items() if value is not None}
    every = checks.integer(f"index_topk_freq of {source}", given.get("index_topk_freq", 1), 1)
    offset = checks.integer(f"index_skip_topk_offset of {source}", given.get("index_skip_topk_offset", 2), 0)
    return [layer for layer in range(count) if max(layer - offset + 1, 0) % every == 0]
