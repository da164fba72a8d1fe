"""Finds and reads the served model's config, as vLLM will."""

import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dsa_indexer.families.model_config import HUB_ID, MAX_CONFIG_BYTES, is_preset, model_fields
from dsa_indexer.scripts import tiny_model
from dsa_indexer.scripts.launcher.extra_args import ExtraArgs

LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "model_max_length",
    "max_target_positions",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
ALREADY_SCALED = ("su", "longrope", "llama3")  # kinds of rotary scaling whose config gives the scaled length


class ModelFiles:
    def __init__(self, name: str, extra: ExtraArgs, offline: bool) -> None:
        self._name, self._extra, self._offline = name, extra, offline
        self.problem = "it has no config.json"
        """Why `config` is None, if it is."""

    @functools.cached_property
    def config(self) -> dict[str, Any] | None:
        config = self._read(os.path.expanduser(self._extra.value("--hf-config-path") or self._name), "config.json")
        return None if config is None else {**config, **self._overrides()}

    def sections(self) -> list[Mapping[str, Any]]:
        return list(_sections(self.config or {}))

    def ships_code(self) -> bool:
        tokenizer = self._read(self._name, "tokenizer_config.json") if Path(self._name).is_dir() else None
        return any(section.get("auto_map") for section in (*self.sections(), tokenizer or {}))

    def length(self) -> int | None:
        """The most tokens that vLLM derives from the config."""
        if self._name in tiny_model.FAMILIES and not Path(self._name).exists():
            return tiny_model.MAX_POSITIONS
        if is_preset(self._name):
            return int(model_fields(self._name)[0]["max_model_len"])
        config = self.config or {}
        text = config["text_config"] if isinstance(config.get("text_config"), Mapping) else config
        lengths = [value for key in LENGTH_KEYS if type(value := text.get(key)) is int and value > 0]
        if not lengths:
            return None
        rope = text.get("rope_parameters") or text.get("rope_scaling")
        if not isinstance(rope, Mapping) or not isinstance(rope.get("factor"), (int, float)):
            return min(lengths)
        kind = rope.get("rope_type") or rope.get("type")
        if kind in ALREADY_SCALED or "gemma3" in str(text.get("model_type")):
            return min(lengths)
        unscaled = rope.get("original_max_position_embeddings") if kind == "yarn" else None
        return int((unscaled or min(lengths)) * rope["factor"])

    def _overrides(self) -> dict[str, Any]:
        try:
            overrides = json.loads(self._extra.value("--hf-overrides") or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"--hf-overrides in -e must be JSON: {error}") from None
        return overrides if isinstance(overrides, dict) else {}

    def _read(self, name: str, file_name: str) -> dict[str, Any] | None:
        path = self._find(name, file_name)
        if path is None:
            return None
        try:
            with path.open("rb") as file:
                config = json.loads(file.read(MAX_CONFIG_BYTES))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(config, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
        return config

    def _find(self, name: str, file_name: str) -> Path | None:
        path = Path(name)
        if path.exists():
            found = path if path.suffix == ".json" and path.is_file() else path / file_name
            return found if found.is_file() else None
        if not HUB_ID.fullmatch(name):
            self.problem = "it is neither a folder nor a Hugging Face id"
            return None
        revision = self._extra.value("--revision")
        token = next((value for option in self._extra.find("--hf-token") for value in option.values), None)
        try:
            from huggingface_hub import hf_hub_download, try_to_load_from_cache

            if not self._offline:
                return Path(hf_hub_download(name, file_name, revision=revision, token=token))
            cached = try_to_load_from_cache(name, file_name, revision=revision)
        except Exception as error:  # the hub client's errors share no base class
            self.problem = f"{type(error).__name__} from the hub"
            return None
        self.problem = "it is not cached, and -D downloads nothing"
        return Path(cached) if isinstance(cached, str) else None


def _sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """At any depth: multimodal models nest the language model's config, and may name its type outside it."""
    yield config
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _sections({"model_type": config.get("model_type"), **value})
