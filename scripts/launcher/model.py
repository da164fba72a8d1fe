"""The little that the launcher needs to know about a model. Any model may be served, with an indexer or without."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dsa_indexer.families.model_config import HUB_ID, MAX_CONFIG_BYTES, PRESETS, names_an_indexer
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.settings import Settings


class Model(NamedTuple):
    identity: str
    """A digest of its config, so that a moved folder is the same model; failing that, its name."""
    has_indexer: bool
    has_experts: bool
    has_latent_attention: bool


def read_model(settings: Settings, console: Console) -> Model:
    path = _find_config(settings, console)
    if path is None:
        indexed = any(preset in settings.model_name for preset in PRESETS)
        console.notice(
            f"the config of {settings.model} could not be read{' offline' if console.dry_run else ''}; assuming "
            f"a model with experts and, by its name, {'an' if indexed else 'no'} indexer"
        )
        return Model(settings.model, has_indexer=indexed, has_experts=True, has_latent_attention=indexed)
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    sections = list(_sections(config))
    keys = {key for section in sections for key, value in section.items() if value}
    indexed = any(names_an_indexer(section.get) for section in sections)
    return Model(
        identity=f"config {hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]}",
        has_indexer=indexed,
        # Every family with an indexer has experts and latent attention, even where its config leaves them unsaid.
        has_experts=indexed or any("experts" in key for key in keys),
        has_latent_attention=indexed or "kv_lora_rank" in keys,
    )


def _sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """At any depth: multimodal models nest the language model's config, and may name its type outside it."""
    yield config
    for value in config.values():
        if isinstance(value, Mapping):
            yield from _sections({"model_type": config.get("model_type"), **value})


def _find_config(settings: Settings, console: Console) -> Path | None:
    path = Path(settings.model)
    if path.exists():
        config = path if path.suffix == ".json" and path.is_file() else path / "config.json"
        return config if config.is_file() else None
    if settings.model.startswith(("/", ".")):
        console.obstacle(f"-w names {settings.model}, which does not exist")
    if not HUB_ID.fullmatch(settings.model):
        return None
    revision = settings.extra.value("--revision")
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        fetch = try_to_load_from_cache if console.dry_run else hf_hub_download
        found = fetch(settings.model, "config.json", revision=revision)
    except Exception:  # the hub client's errors share no base class, and vLLM will report a wrong id itself
        return None
    return Path(found) if isinstance(found, str) else None
