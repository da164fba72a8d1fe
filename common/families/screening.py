"""Refuses, by the name of the key, a config whose selection the indexer would get wrong."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from dsa_indexer.families.config_keys import FAMILY_DEFAULTS, ConfigKeys, family_of

GEOMETRY_KEYS = {"num_heads": "index_n_heads", "head_dim": "index_head_dim", "topk": "index_topk"}

# Indexers that score or select by another rule: a key that marks one, and the `model_type`s that have it by default.
OTHER_KINDS = {
    "index_topk_blocks": ("MiniMax M3's, which selects blocks", ("minimax_m3", "minimax_m3_vl")),
    "indexer_budget": ("Qwen4's", ("qwen4", "qwen4_moe")),
    "index_pool_size": ("Kolibri's", ("kolibri1_1",)),
    "use_compressed_indexer": ("HY V4 Flash's", ("hy_v4_flash",)),
    "sdsa_indexer_dtype": ("Nemotron's SDSA", ("nemotron_shortcut",)),
    "dsa_config": ("Kimi K3's", ()),
    "dsa": ("Mistral's, in the layout of params.json", ()),
    "step5_sparse_config": ("an older form of Step5's", ()),
    "step3p5_sparse_config": ("an older form of Step5's", ()),
}
SPARSE_SECTIONS = ("sparse_config", "sparse_attention_config")

# A key with such a name is the indexer's. Unless it is known, it may change what is selected.
INDEXER_KEY = re.compile(r"(sparse_|compressed_)?index(er)?_|candidate_(source|topk|block)|(kv|q)_block_size$")
REGION_KEY = re.compile(r"index(er)?_|sparse_|region_|topk_|.*(init|local|sink|window)")
# These shape the queries and keys that the model hands over, or concern its training or its drafts.
MODELS_OWN_KEY = re.compile(r"(^|_)(rope|nope|norm|ssmax|softmax|hadamard|loss|mtp)(_|$)")
FORCED_KEYS = {"first_keys": "index_init_tokens", "recent_keys": "index_local_tokens"}
CACHE_DTYPE_KEYS = ("indexer_kv_dtype", "index_dtype")  # the second is LongCat's
KNOWN_KEYS = {
    *GEOMETRY_KEYS.values(),
    *FORCED_KEYS.values(),
    *CACHE_DTYPE_KEYS,
    *("index_kpool", "index_kpool_always_select_tail", "index_kpool_compress"),
    *("indexer_logits_dtype", "kv_block_size", "q_block_size"),
    *("indexer_types", "index_sharing", "index_source_layer_ids"),
    *("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
    *("candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"),
}
KNOWN_REGION_KEYS = {"sparse_indexer_num_heads", "sparse_indexer_num_k_heads", "index_tp_size", "region_block_size"}


def names_an_indexer(setting: Callable[[str], Any]) -> bool:
    """Supported or not, so that no sparse model passes for a dense one. `setting` gives None for a missing key."""
    family, section = family_of(setting("model_type")), setting("sparse_config")
    if isinstance(section, Mapping) and _is_step5(family, section):
        return section.get("enabled") is not False
    if _other_kind(family, setting):
        return True
    if setting("use_dsa") is False:
        return False
    # Not the head size: config classes fill that in even where the indexer is off.
    given = [setting(key) for key in ("index_topk", "index_n_heads", "index_kpool", "candidate_source_layer_id")]
    return any(map(_is_set, given)) or (family in FAMILY_DEFAULTS and given[0] is None)


def has_regions(keys: ConfigKeys) -> bool:
    return keys.get("sparse_config") is not None and _is_step5(keys.family, keys.section("sparse_config").values)


def require_an_indexer(keys: ConfigKeys) -> None:
    """The model must have an indexer of a kind that is served here."""
    model = f"{keys.source} (model_type {keys.get('model_type')!r})"
    if kind := _other_kind(keys.family, keys.get):
        raise ValueError(f"{model} has another kind of indexer, which is not supported: {kind}")
    if has_regions(keys):
        if not keys.section("sparse_config").flag("enabled", True):
            raise ValueError(f"{model} has no indexer: its sparse_config is not enabled")
        return
    for key in SPARSE_SECTIONS:
        if _is_set(keys.get(key)):
            raise ValueError(f"{model} has another kind of sparse attention, which is not supported: see its {key}")
    if not keys.flag("use_dsa", True):
        raise ValueError(f"{model} has no indexer: its use_dsa is false")
    if keys.values.get("index_topk", True) in (None, 0):
        raise ValueError(f"{model} has no indexer: its index_topk is {keys.get('index_topk', 'null')}")
    if missing := ", ".join(key for key in GEOMETRY_KEYS.values() if keys.get(key) is None):
        signs = ", ".join(key for key in _set_keys(keys, INDEXER_KEY) if key != "index_head_dim" and "index" in key)
        if signs:
            raise ValueError(
                f"{model} has another kind of indexer, or an incomplete config: it sets {signs} but lacks {missing}"
            )
        raise ValueError(f"{model} has no indexer: its config lacks {missing}")


def refuse_unknown_keys(keys: ConfigKeys) -> None:
    unknown = [keys.name(key) for key in _set_keys(keys, INDEXER_KEY) if key not in KNOWN_KEYS]
    if has_regions(keys):
        section = keys.section("sparse_config")
        unknown += [section.name(key) for key in _set_keys(section, REGION_KEY) if key not in KNOWN_REGION_KEYS]
    per_layer = keys.section("per_layer_config")
    for layer in per_layer.values:
        unknown += [
            f"{key} in {keys.name('per_layer_config')}" for key in _set_keys(per_layer.section(layer), INDEXER_KEY)
        ]
    if unknown:
        raise ValueError(
            f"{unknown[0]} is not supported, and may change which keys are selected. "
            "If you know that it does not, set it to null"
        )


def refuse_unsupported_rules(keys: ConfigKeys) -> None:
    keys.choice("indexer_logits_dtype", ("auto", "float32"))
    for key in ("kv_block_size", "q_block_size"):  # above 1, LongCat selects blocks of keys for blocks of queries
        keys.choice(key, (1,))


def _is_set(value: Any) -> bool:
    return value not in (None, 0, -1, "", [], {})


def _set_keys(keys: ConfigKeys, pattern: re.Pattern[str]) -> list[str]:
    names = (str(key) for key, value in keys.values.items() if _is_set(value))
    return [key for key in names if pattern.match(key) and not MODELS_OWN_KEY.search(key)]


def _is_step5(family: str, sparse_config: Mapping[str, Any]) -> bool:
    """Other families use the same key for other kinds of sparse attention."""
    return family.startswith("step5") or "proxy_dim" in sparse_config


def _other_kind(family: str, setting: Callable[[str], Any]) -> str | None:
    for key, (kind, families) in OTHER_KINDS.items():
        if family in families or _is_set(setting(key)):
            return f"{kind} ({key})"
    return None
