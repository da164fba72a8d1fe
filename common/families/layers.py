"""Reads from a model's config which layers run an indexer, and which reuse another's indices."""

from bisect import bisect_right
from collections.abc import Collection
from typing import Any, NamedTuple

from dsa_indexer.families import geometry, screening
from dsa_indexer.families.config_keys import MAX_LAYERS, V4, V4_RATIO, ConfigKeys
from dsa_indexer.families.model_config import Model, read_config

FULL, V4_INDEXED = "full_attention", "compressed_sparse_attention"
INDEXED_TYPES = {"indexed_attention", "deepseek_sparse_attention", "sparse_attention", "sparse", V4_INDEXED}
UNINDEXED_TYPES = {"linear_attention", "sliding_attention", "heavily_compressed_attention", "mamba", "conv"}
ALWAYS_SPARSE = ("deepseek_v32", "glm_moe_dsa", "glm5_next")  # these give a "full_attention" layer an indexer too


class _Selection(NamedTuple):
    compress_ratio: int
    indices_from: int
    """The layer that selects them: itself, unless it shares an earlier one's."""
    keys_from: int
    """The layer whose cache that selection reads."""


class SparseLayer(_Selection):
    """A layer whose attention reads indices. It unpacks and compares as three items, without `candidates_from`."""

    _candidates_from: int | None = None

    def __new__(
        cls, compress_ratio: int, indices_from: int, keys_from: int, candidates_from: int | None = None
    ) -> "SparseLayer":
        layer = super().__new__(cls, compress_ratio, indices_from, keys_from)
        layer._candidates_from = candidates_from
        return layer

    @property
    def candidates_from(self) -> int | None:
        """The source of candidate blocks, if that selection is the source's own or a later one."""
        return self._candidates_from

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), "candidates_from": self.candidates_from}

    def _replace(self, **changes: Any) -> "SparseLayer":
        return type(self)(**{**self._asdict(), **changes})

    __replace__ = _replace  # for `copy.replace`

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, candidates_from={self.candidates_from})"


def sparse_layers(model: Model) -> dict[int, SparseLayer]:
    """By layer number, for a preset, a model folder, a config.json, its parsed contents or a Hugging Face id."""
    keys = read_config(model)
    if keys.get("model_type") is not None or keys.get("architectures"):  # otherwise, a bare description of layers
        screening.require_an_indexer(keys)
    screening.refuse_unknown_keys(keys)
    count = keys.layer_count()
    ratios = _ratios(keys, count)
    selecting = sorted(ratios.keys() & _selecting(keys, count, ratios))
    caching = sorted(keys.integers("kv_source_layer_ids")) or selecting

    def latest(candidates: list[int], layer: int, what: str) -> int:
        if not (earlier := bisect_right(candidates, layer)):
            raise ValueError(f"layer {layer} of {keys.source} shares {what}, but no earlier layer has any")
        return candidates[earlier - 1]

    source = geometry.candidate_source(keys)
    if source is not None and source not in selecting:
        raise ValueError(f"{keys.name('candidate_source_layer_id')} must be a layer that runs an indexer, got {source}")

    def describe(layer: int) -> SparseLayer:
        own = latest(selecting, layer, "indices")
        candidates_from = source if source is not None and own >= source else None
        return SparseLayer(ratios[layer], own, latest(caching, own, "keys"), candidates_from)

    return {layer: describe(layer) for layer in ratios}


def _ratios(keys: ConfigKeys, count: int) -> dict[int, int]:
    """Of the layers that attend sparsely."""
    listed, has_types = geometry.listed_ratios(keys), keys.get("layer_types") is not None
    if listed and len(listed) < count and not (keys.family == V4 and has_types):
        raise ValueError(f"{keys.name('compress_ratios')} must cover {count} layers, got {listed}")
    if keys.family == V4:
        ratio = geometry.v4_ratio(keys)
        if listed and not has_types:
            return {layer: ratio for layer, own in enumerate(listed) if own in (V4_RATIO, ratio)}
    elif listed:
        return {layer: ratio for layer, ratio in enumerate(listed) if ratio}
    elif screening.has_regions(keys) or keys.get("sparse_config") == {}:
        ratio = geometry.region_fields(keys)["compress_ratio"]
    else:
        ratio = geometry.pool_size(keys)
    return dict.fromkeys(_layers_by_type(keys, count) if has_types else _default_layers(keys, count), ratio)


def _layers_by_type(keys: ConfigKeys, count: int) -> list[int]:
    types = _per_layer(keys, "layer_types", count, INDEXED_TYPES | UNINDEXED_TYPES | {FULL})
    # Beside layers that are marked as sparse, "full_attention" means dense. Older configs mark none.
    is_full_sparse = keys.family in ALWAYS_SPARSE or keys.get("use_dsa") or INDEXED_TYPES.isdisjoint(types)
    return [layer for layer, kind in enumerate(types) if kind in INDEXED_TYPES or (kind == FULL and is_full_sparse)]


def _default_layers(keys: ConfigKeys, count: int) -> Collection[int]:
    """As transformers fills in a missing `layer_types`."""
    if keys.family == "dots3_note" and keys.flag("use_sliding_window", True):
        return [layer for layer in range(count) if layer == 0 or layer % 4 == 1]
    return {V4: range(3, count, 2), "glm5_next": range(3, count, 4)}.get(keys.family, range(count))


def _selecting(keys: ConfigKeys, count: int, sparse: Collection[int]) -> Collection[int]:
    """The layers that run an indexer if they are sparse, by the first way to say so that the config uses."""
    if sources := keys.integers("index_source_layer_ids"):
        return sources
    for key in ("indexer_types", "index_sharing"):
        if keys.get(key) is not None:
            kinds = _per_layer(keys, key, count, {"full", "shared"})
            return [layer for layer, kind in enumerate(kinds) if kind == "full"]
    if keys.family != V4:
        return _scheduled(keys, range(count))
    # Only vllm-ascend shares on V4. It does so on request, and counts only the layers that have an indexer.
    return _scheduled(keys, sparse) if keys.flag("use_index_cache", False) else sparse


def _scheduled(keys: ConfigKeys, layers: Collection[int]) -> list[int]:
    """Those of `layers` that select, by their place among them."""
    pattern = keys.get("index_topk_pattern")
    if pattern is not None:
        if not isinstance(pattern, (str, list, tuple)) or any(
            each not in ("F", "S", "full", "shared") for each in pattern
        ):
            raise ValueError(f"{keys.name('index_topk_pattern')} must have an F or S for each layer, got {pattern!r}")
        return [layer for place, layer in enumerate(layers) if place >= len(pattern) or pattern[place] in ("F", "full")]
    if (every := keys.integer("cli_factor", 1, low=0)) > 1:  # LongCat's name for it
        offset = 1
    else:
        every = max(keys.integer("index_topk_freq", 1, low=-MAX_LAYERS), 1)  # as transformers reads it
        offset = keys.integer("index_skip_topk_offset", 2, low=-MAX_LAYERS)
    return [layer for place, layer in enumerate(layers) if max(place - offset + 1, 0) % every == 0]


def _per_layer(keys: ConfigKeys, key: str, count: int, allowed: set[str]) -> list[Any]:
    """Later entries are those of MTP layers, or of layers that were cut off."""
    values = keys.get(key)
    if not isinstance(values, (list, tuple)) or len(values) < count:
        raise ValueError(f"{keys.name(key)} must be a list that covers {count} layers, got {values!r}")
    for value in values[:count]:
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"{keys.name(key)} must hold only {', '.join(map(repr, sorted(allowed)))}, got {value!r}")
    return list(values[:count])
