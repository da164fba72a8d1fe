"""Finds a model's config, by a preset's name, a path or a Hugging Face id, and reads the indexer's fields from it."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsa_indexer.families import screening
from dsa_indexer.families.config_keys import ConfigKeys
from dsa_indexer.families.geometry import Fields, geometry_fields

Model = str | os.PathLike[str] | Mapping[str, Any]

# Each is its family's defaults, but for what the published checkpoint sets otherwise.
PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3.2": {"model_type": "deepseek_v32"},
    "deepseek-v4": {"model_type": "deepseek_v4", "compress_ratios": [0, 0, *[4, 128] * 20, 4]},
    "deepseek-v4.1": {
        "model_type": "deepseek_v41",
        "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20,
        "kv_source_layer_ids": [2, 8, 14, 20],
        "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
        "candidate_source_layer_id": 20,
        "candidate_block_size": 8,
        "candidate_topk_blocks": 2048,
    },
    "glm-5": {"model_type": "glm_moe_dsa"},
    "glm-5.3-flash": {"model_type": "glm5_next", "index_kpool": 4},
    "step5": {"model_type": "step5", "sparse_config": {}, "max_position_embeddings": 1 << 20},
}
MAX_CONFIG_BYTES = 16 << 20
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def model_fields(model: Model) -> list[Fields]:
    """The `IndexerConfig` fields that the model fixes, once for each of its compression ratios."""
    keys = read_config(model)
    screening.require_an_indexer(keys)
    screening.refuse_unsupported_rules(keys)
    screening.refuse_unknown_keys(keys)
    return geometry_fields(keys)


def read_config(model: Model) -> ConfigKeys:
    if isinstance(model, Mapping):
        return ConfigKeys.of_model(model, "the model")
    if not isinstance(model, (str, os.PathLike)):
        raise TypeError(f"model must be a preset, a path, a Hugging Face id or a dict, got {model!r}")
    if isinstance(model, str) and is_preset(model):
        return ConfigKeys.of_model(PRESETS[model.lower()], f"the preset {model}")
    return ConfigKeys.of_model(_read_json(_locate(os.fspath(model))), os.fspath(model))


def is_preset(name: str) -> bool:
    """A checkpoint's folder often has a preset's name, and then its own config counts."""
    return name.lower() in PRESETS and not (Path(name).is_file() or Path(name, "config.json").is_file())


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
        contents = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(contents).__name__}")
    return contents
