"""Turns the keys of a model's config into fields of `IndexerConfig`."""

from typing import Any

from dsa_indexer.budget import checked_megabytes
from dsa_indexer.families.config_keys import MAX_LAYERS, V4, V4_RATIO, V4_UNINDEXED_RATIO, ConfigKeys
from dsa_indexer.families.screening import CACHE_DTYPE_KEYS, FORCED_KEYS, GEOMETRY_KEYS, has_regions

Fields = dict[str, Any]

KEYS_PER_BLOCK = 64  # in vLLM's pages for V4 and for pools
REGION_BUDGET_MB = 128
CACHE_DTYPES = {"fp8": "fp8", "fp8_e4m3": "fp8", "bf16": "bf16", "bfloat16": "bf16"}


def geometry_fields(keys: ConfigKeys) -> list[Fields]:
    """Once for each of the model's compression ratios, from the least."""
    variants = [region_fields(keys)] if has_regions(keys) else _key_fields(keys)
    length_key = next(filter(keys.get, ("max_position_embeddings", "max_seq_len")), None)
    context = {"max_model_len": keys.integer(length_key)} if length_key else {}
    return [
        {**fields, **context, **_cache_fields(keys), **_forced_fields(keys, fields), **_candidate_fields(keys, fields)}
        for fields in variants
    ]


def candidate_source(keys: ConfigKeys) -> int | None:
    """The layer that chooses candidate blocks. As in vLLM and SGLang, there is none without a number of blocks."""
    key = "candidate_source_layer_id"
    layer = keys.integer(key, -1, low=-1)
    # A model that was cut down may have lost its source layer.
    if not 0 <= layer < keys.layer_count(MAX_LAYERS) or not keys.integer("candidate_topk_blocks", 0, low=0):
        return None
    ratios, selecting = listed_ratios(keys), keys.integers("index_source_layer_ids")
    if (selecting and layer not in selecting) or (ratios and not any(ratios[layer : layer + 1])):
        raise ValueError(f"{keys.name(key)} must be a layer that runs an indexer, got {layer}")
    if len(later := sorted(set(ratios[layer:]) - {0})) > 1:
        raise ValueError(f"the layers from {keys.name(key)} on must have one compression ratio, got {later}")
    return layer


def v4_ratio(keys: ConfigKeys) -> int:
    """That of its layers with an indexer."""
    rate = keys.section("compress_rates").integer("compressed_sparse_attention", V4_RATIO)
    return keys.integer("compress_rate_csa", rate)


def pool_size(keys: ConfigKeys) -> int:
    size = keys.integer("index_kpool", 1)
    if size > 1 and not keys.flag("index_kpool_compress", True):
        raise ValueError(f"{keys.name('index_kpool_compress')} must be true: pools without one key are not supported")
    return size


def listed_ratios(keys: ConfigKeys) -> list[int]:
    """`compress_ratios` without its MTP layers. A layer of ratio 0 attends to a window, and has no indexer."""
    ratios = keys.integers("compress_ratios")[: keys.layer_count(MAX_LAYERS)]
    allowed = {0, 1, V4_RATIO, v4_ratio(keys), V4_UNINDEXED_RATIO} if keys.family == V4 else {0, 1, 2}
    if not allowed.issuperset(ratios):
        raise ValueError(
            f"{keys.name('compress_ratios')} must hold only {sorted(allowed)} for model_type "
            f"{keys.get('model_type')!r}, got {sorted(set(ratios))}"
        )
    for key in ("compress_rates", "compress_rate_csa"):
        if keys.family != V4 and keys.get(key):
            raise ValueError(f"{keys.source} has {key}, which is read for {V4} alone")
    return ratios


def region_fields(keys: ConfigKeys) -> Fields:
    section = keys.section("sparse_config")
    section.choice("sparse_indexer_num_k_heads", (1,))
    section.choice("compression_method", ("csa_block_compress",))
    section.choice("attention_impl", ("sparse_gqa",))
    section.choice("apply_to_layer_types", (["full_attention"], ("full_attention",)))
    return {
        "selects": "regions",
        "num_heads": section.integer("sparse_indexer_num_heads", 16),
        "head_groups": section.integer("index_tp_size", section.integer("num_provider_groups", 4)),
        "head_dim": section.integer("proxy_dim", 256),
        "topk": section.integer("topk", 512),
        "compress_ratio": section.integer("region_block_size", 8),
        "scale_format": "none",
        "max_scratch_mb": min(checked_megabytes(None), REGION_BUDGET_MB),
    }


def _key_fields(keys: ConfigKeys) -> list[Fields]:
    fields = {field: keys.integer(key) for field, key in GEOMETRY_KEYS.items()}
    ratios = sorted(set(listed_ratios(keys)) - {0}) or [1]
    if keys.get("index_kpool") is not None:
        if keys.family == V4 or ratios != [1]:
            raise ValueError(f"{keys.source} has both index_kpool and compressed keys, which is not supported")
        return [{**fields, **_pool_fields(keys)}]
    if keys.family == V4:
        return [{**fields, "compress_ratio": v4_ratio(keys), "block_size": KEYS_PER_BLOCK * v4_ratio(keys)}]
    return [{**fields, "compress_ratio": ratio} for ratio in ratios]


def _pool_fields(keys: ConfigKeys) -> Fields:
    size, tokens = pool_size(keys), keys.integer("index_topk")
    if tokens % size:
        raise ValueError(f"{keys.name('index_topk')} must be a multiple of index_kpool ({size}), got {tokens}")
    return {
        "selects": "pools",
        "topk": tokens // size,
        "compress_ratio": size,
        "block_size": KEYS_PER_BLOCK * size,
        "select_tail": keys.flag("index_kpool_always_select_tail", True),
    }


def _forced_fields(keys: ConfigKeys, fields: Fields) -> Fields:
    counts = {field: keys.integer(key, 0, low=0) for field, key in FORCED_KEYS.items()}
    for field, key in FORCED_KEYS.items():
        if counts[field] and fields["compress_ratio"] > 1:
            raise ValueError(f"{keys.name(key)} counts tokens, and is not supported where several share a key")
    return counts


def _candidate_fields(keys: ConfigKeys, fields: Fields) -> Fields:
    """Only the source's ratio has them, since layers of any other come before it."""
    layer = candidate_source(keys)
    if layer is None:
        return {}
    if keys.family == V4 or "selects" in fields:
        raise ValueError(f"{keys.name('candidate_source_layer_id')} is not supported for {V4}, pools or regions")
    if (ratios := listed_ratios(keys)) and ratios[layer] != fields["compress_ratio"]:
        return {}
    sizes = {key: keys.integer(key) for key in ("candidate_block_size", "candidate_topk_blocks")}
    return {**sizes, "candidate_source_layer": layer}


def _cache_fields(keys: ConfigKeys) -> Fields:
    key = next(filter(keys.get, CACHE_DTYPE_KEYS), CACHE_DTYPE_KEYS[0])
    if keys.get(key) == "mxfp4":
        raise ValueError(f"{keys.source} uses an MXFP4 cache ({key}), which is not supported")
    name = keys.choice(key, ("auto", *CACHE_DTYPES))
    return {} if name == "auto" else {"cache_dtype": CACHE_DTYPES[name]}
