"""Reads an indexer's geometry from a preset or a model's config.json."""

import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dsa_indexer import checks

Model = str | os.PathLike[str] | Mapping[str, Any]

V4_INDEXER_RATIO, V4_BLOCK_SIZE = 4, 256
POOLS_PER_BLOCK = 64
REGION_BUDGET_MB = 128
REGION_DEFAULTS = {
    "sparse_indexer_num_heads": 16,
    "proxy_dim": 256,
    "topk": 512,
    "region_block_size": 8,
    "num_provider_groups": 4,
}


def _preset(model_type: str, heads: int, topk: int, context: int | None, **others: Any) -> dict[str, Any]:
    geometry = {"index_n_heads": heads, "index_head_dim": 128, "index_topk": topk}
    return {"model_type": model_type, **geometry, "max_position_embeddings": context, **others}


PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": _preset("deepseek_v32", 64, 2048, 163840),
    "deepseek-v4": _preset("deepseek_v4", 64, 512, 1 << 20),
    "deepseek-v4.1": _preset("deepseek_v41", 32, 512, None, compress_ratios=[1, 2]),
    "glm-5": _preset("glm_moe_dsa", 32, 2048, 202752),
    "glm-5.3-flash": _preset("glm5_next", 32, 2048, 1 << 20, index_kpool=16),
    "step5": {"model_type": "step5", "sparse_config": REGION_DEFAULTS, "max_position_embeddings": 1 << 20},
}

GEOMETRY_KEYS = {"num_heads": "index_n_heads", "head_dim": "index_head_dim", "topk": "index_topk"}
# Passing over these would select the wrong keys without complaint.
UNSUPPORTED_KEYS = {
    "candidate_source_layer_id": "candidate blocks",
    "step5_sparse_config": "an older layout of regions",
    "step3p5_sparse_config": "an older layout of regions",
}
# Not the head size: config classes fill that in even where the indexer is off.
INDEXER_KEYS = ("index_topk", "index_n_heads", "index_kpool", "dsa_config", *UNSUPPORTED_KEYS)
MAX_CONFIG_BYTES = 16 << 20
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def model_fields(model: Model) -> list[dict[str, Any]]:
    """The `IndexerConfig` fields that the model fixes, once for each of its compression ratios."""
    config, source = read_config(model)
    for key, feature in UNSUPPORTED_KEYS.items():
        if config.get(key) not in (None, -1):
            raise ValueError(f"{source} uses {feature} ({key}), which is not supported")
    if config.get("indexer_kv_dtype") == "mxfp4":
        raise ValueError(f"{source} uses an MXFP4 cache (indexer_kv_dtype), which is not supported")
    variants = _key_fields(config, source) if config.get("sparse_config") is None else [_region_fields(config, source)]
    length_key = next(filter(config.get, ("max_position_embeddings", "max_seq_len")), None)
    context = {"max_model_len": _count(config, length_key, source)} if length_key else {}
    return [{**fields, **context} for fields in variants]


def names_an_indexer(setting: Callable[[str], Any]) -> bool:
    """Supported or not, so that no sparse model passes for a dense one. `setting` gives None for a missing key."""
    section = setting("sparse_config")
    if isinstance(section, Mapping) and _is_step5(setting("model_type"), section):
        return section.get("enabled") is not False
    return any(setting(key) not in (None, 0, -1, {}) for key in INDEXER_KEYS)


def read_config(model: Model) -> tuple[Mapping[str, Any], str]:
    """The language model's config, and what errors call it."""
    if isinstance(model, Mapping):
        config, source = model, "the model"
    elif not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"model must be a preset, a path, a Hugging Face id or a dict, got {model!r}")
    elif isinstance(model, str) and model.lower() in PRESETS:
        config, source = PRESETS[model.lower()], f"the preset {model}"
    else:
        config, source = _read_json(_locate(os.fspath(model))), os.fspath(model)
    nested = config.get("text_config")
    return {**config, **nested} if isinstance(nested, Mapping) else config, source


def integers(config: Mapping[str, Any], key: str, source: str) -> list[int]:
    values = config.get(key) or []
    if not isinstance(values, (list, tuple)) or not all(type(value) is int for value in values):
        raise ValueError(f"{key} of {source} must be a list of integers, got {values!r}")
    return list(values)


def v4_ratio(config: Mapping[str, Any]) -> int:
    """Its layers of other ratios have no indexer."""
    rates = config.get("compress_rates")
    return (rates.get("compressed_sparse_attention") if isinstance(rates, Mapping) else None) or V4_INDEXER_RATIO


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if model and path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"model folder {model} has no config.json")
        return path / "config.json"
    if path.is_file():
        return path
    if model.endswith(".json") or not HUB_ID.fullmatch(model):
        raise ValueError(
            f"model must be a preset ({', '.join(PRESETS)}), an existing folder or config.json, "
            f"or a Hugging Face id, got {model!r}"
        )
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"model {model!r} is no preset or path; reading it as a Hugging Face id needs `pip install huggingface-hub`"
        ) from None
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub client's errors share no base class
        raise ValueError(f"model {model!r} is no preset or path, and Hugging Face gave no config: {error}") from error


def _read_json(path: Path) -> Mapping[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is no model config: it exceeds {MAX_CONFIG_BYTES >> 20} MiB")
    try:
        contents = json.loads(path.read_bytes())  # from bytes, json detects UTF-16 and a BOM
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(contents).__name__}")
    return contents


def _count(config: Mapping[str, Any], key: str, source: str) -> int:
    value = config[key]
    is_whole = isinstance(value, float) and value.is_integer()  # as some writers of JSON save a count
    return checks.integer(f"{key} of {source}", int(value) if is_whole else value, 1, None)


def _key_fields(config: Mapping[str, Any], source: str) -> list[dict[str, Any]]:
    missing = [key for key in GEOMETRY_KEYS.values() if config.get(key) is None]
    if missing:
        raise ValueError(
            f"{source} (model_type {config.get('model_type')!r}) has no indexer: its config lacks {', '.join(missing)}"
        )
    fields = {field: _count(config, key, source) for field, key in GEOMETRY_KEYS.items()}
    if config.get("index_kpool") is not None:
        return [{**fields, **_pool_fields(config, source)}]
    if config.get("model_type") == "deepseek_v4":
        return [{**fields, "compress_ratio": v4_ratio(config), "block_size": V4_BLOCK_SIZE}]
    if config.get("compress_rates"):
        raise ValueError(f"{source} has compress_rates, which are read for deepseek_v4 alone")
    ratios = {max(ratio, 1) for ratio in integers(config, "compress_ratios", source)}  # 0 means uncompressed
    return [{**fields, "compress_ratio": ratio} for ratio in sorted(ratios or {1})]


def _pool_fields(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    size, tokens = _count(config, "index_kpool", source), _count(config, "index_topk", source)
    if tokens % size:
        raise ValueError(f"index_topk of {source} must be a multiple of index_kpool ({size}), got {tokens}")
    return {
        "selects": "pools",
        "topk": tokens // size,
        "compress_ratio": size,
        "block_size": POOLS_PER_BLOCK * size,
        "select_tail": config.get("index_kpool_always_select_tail", True),
    }


def _is_step5(model_type: Any, sparse_config: Mapping[str, Any]) -> bool:
    """Other families use the same key for other kinds of sparse attention."""
    return str(model_type).startswith("step5") or "proxy_dim" in sparse_config


def _region_fields(config: Mapping[str, Any], source: str) -> dict[str, Any]:
    section = config["sparse_config"]
    if not isinstance(section, Mapping):
        raise ValueError(f"sparse_config of {source} must be a JSON object, got {section!r}")
    is_step5 = _is_step5(config.get("model_type"), section)
    if not is_step5 or section.get("enabled") is False:
        raise ValueError(
            f"{source} (model_type {config.get('model_type')!r}) has no indexer: its sparse_config is "
            + ("not enabled" if is_step5 else "not Step5's")
        )
    values = {**REGION_DEFAULTS, **{key: value for key, value in section.items() if value is not None}}
    for key, supported in (("sparse_indexer_num_k_heads", 1), ("compression_method", "csa_block_compress")):
        if values.get(key, supported) != supported:
            raise ValueError(f"sparse_config.{key} of {source} must be {supported!r}, got {values[key]!r}")
    keys = {
        "num_heads": "sparse_indexer_num_heads",
        "head_groups": "index_tp_size" if "index_tp_size" in values else "num_provider_groups",
        "head_dim": "proxy_dim",
        "topk": "topk",
        "compress_ratio": "region_block_size",
    }
    return {
        "selects": "regions",
        **{field: _count(values, key, f"the sparse_config of {source}") for field, key in keys.items()},
        "scale_format": "none",
        "max_scratch_mb": REGION_BUDGET_MB,
    }
