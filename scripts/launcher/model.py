"""The little that the launcher needs to know about a model. Any model may be served, with an indexer or without."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from dsa_indexer.families.model_config import PRESETS
from dsa_indexer.families.screening import names_an_indexer
from dsa_indexer.integrations.vllm import SWITCH, is_on
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.settings import Settings

TRUST = "--trust-remote-code"


class Model(NamedTuple):
    identity: str
    """A digest of its config, so that a moved folder is the same model; failing that, its name."""
    has_indexer: bool
    has_experts: bool
    has_latent_attention: bool


def read_model(settings: Settings, environ: Mapping[str, str], console: Console) -> Model:
    files = settings.model_files
    if settings.model.startswith(("/", ".")) and not Path(settings.model).exists():
        console.obstacle(f"-w names {settings.model}, which does not exist")
    if (config := files.config) is None:
        return _assumed(settings, environ, console)
    if files.ships_code() and not settings.extra.mentions(TRUST):
        console.notice(
            f"{settings.model} ships its own code, which is not run. If vLLM does not know the model, "
            f'and you trust that code, add -e "{TRUST}"'
        )
    sections = files.sections()
    keys = {key for section in sections for key, value in section.items() if value}
    indexed = any(names_an_indexer(section.get) for section in sections)
    return Model(
        identity=f"config {hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:16]}",
        has_indexer=indexed,
        # Every family with an indexer has experts and latent attention, even where its config leaves them unsaid.
        has_experts=indexed or any("experts" in key for key in keys),
        has_latent_attention=indexed or "kv_lora_rank" in keys,
    )


def _assumed(settings: Settings, environ: Mapping[str, str], console: Console) -> Model:
    """Without the plugin, a model with an indexer would be served with dense attention, so the user must say."""
    unread = f"the config of {settings.model} could not be read ({settings.model_files.problem})"
    if not environ.get(SWITCH):
        console.obstacle(f"{unread}; set {SWITCH}=1 if the model has an indexer, or {SWITCH}=0 if not")
    indexed = is_on(SWITCH, environ) or any(preset in settings.model_name for preset in PRESETS)
    console.notice(f"{unread}; assuming a model with experts and {'an' if indexed else 'no'} indexer")
    return Model(settings.model, has_indexer=indexed, has_experts=True, has_latent_attention=indexed)
