"""Reads an indexer's geometry from a preset or a model's config.json."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

V4_INDEXER_RATIO, V4_BLOCK_SIZE = 4, 256
PRESETS: dict[str, dict[str, int]] = {
    "deepseek-v3.2": {"num_heads": 64, "head_dim": 128, "topk": 2048, "block_size": 128, "max_model_len": 163840},
    "deepseek-v4": {
        "num_heads": 64,
        "head_dim": 128,
        "topk": 512,
        "block_size": V4_BLOCK_SIZE,
        "max_model_len": 1048576,
        "compress_ratio": V4_INDEXER_RATIO,
    },
    "glm-5": {"num_heads": 32, "head_dim": 128, "topk": 2048, "block_size": 128, "max_model_len": 202752},
}

GEOMETRY_KEYS = {"num_heads": "index_n_heads", "head_dim": "index_head_dim", "topk": "index_topk"}
# Reading these models as plain indexers would select the wrong keys without complaint.
UNSUPPORTED_KEYS = {
    "index_kpool": "pooled keys",
    "sparse_config": "region selection",
    "candidate_source_layer_id": "candidate blocks",
}
MAX_CONFIG_BYTES = 16 << 20
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def model_fields(model: str | os.PathLike[str] | Mapping[str, Any]) -> list[dict[str, Any]]:
    """The `IndexerConfig` fields that the model fixes, once for each of its compression ratios."""
    if isinstance(model, Mapping):
        return _fields_of(model, "the model")
    if not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"model must be a preset, a path, a Hugging Face id or a dict, got {model!r}")
    if isinstance(model, str) and model.lower() in PRESETS:
        return [dict(PRESETS[model.lower()])]
    return _fields_of(_read_json(_locate(os.fspath(model))), os.fspath(model))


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


def _fields_of(model: Mapping[str, Any], source: str) -> list[dict[str, Any]]:
    if isinstance(model.get("text_config"), Mapping):
        model = {**model, **model["text_config"]}
    for key, feature in UNSUPPORTED_KEYS.items():
        if model.get(key) is not None:
            raise ValueError(f"{source} uses {feature} ({key}), which is not supported")
    missing = [key for key in GEOMETRY_KEYS.values() if model.get(key) is None]
    if missing:
        raise ValueError(
            f"{source} (model_type {model.get('model_type')!r}) has no indexer: its config lacks {', '.join(missing)}"
        )
    fields = {field: model[key] for field, key in GEOMETRY_KEYS.items()}
    if model.get("max_position_embeddings") is not None:
        fields["max_model_len"] = model["max_position_embeddings"]
    if model.get("model_type") == "deepseek_v4":
        rates = model.get("compress_rates")
        ratio = rates.get("compressed_sparse_attention") if isinstance(rates, Mapping) else None
        # Its other layers have no indexer.
        return [{**fields, "compress_ratio": ratio or V4_INDEXER_RATIO, "block_size": V4_BLOCK_SIZE}]
    if model.get("compress_rates"):
        raise ValueError(f"{source} has compress_rates, which are read for deepseek_v4 alone")
    ratios = model.get("compress_ratios") or [1]
    if not isinstance(ratios, list) or not all(type(ratio) is int for ratio in ratios):
        raise ValueError(f"compress_ratios of {source} must be a list of integers, got {ratios!r}")
    return [{**fields, "compress_ratio": ratio} for ratio in sorted({ratio or 1 for ratio in ratios})]  # 0 means 1
