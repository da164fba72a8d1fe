"""Puts a server's launch together, and says what its compiled graphs depend on."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dsa_indexer.budget import BUDGET_VARIABLE
from dsa_indexer.integrations.serving.settings import CROSSOVER
from dsa_indexer.integrations.vllm import SWITCH
from dsa_indexer.scripts.launcher import cards
from dsa_indexer.scripts.launcher.arguments import server_command
from dsa_indexer.scripts.launcher.buckets import BUCKET_VARIABLE, add_buckets, bucket_facts
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.installed import find_vllm
from dsa_indexer.scripts.launcher.launch import Launch
from dsa_indexer.scripts.launcher.model import Model, read_model
from dsa_indexer.scripts.launcher.plugin import under_plugin
from dsa_indexer.scripts.launcher.settings import Settings
from dsa_indexer.scripts.launcher.variables import (
    Variables,
    add_device_variables,
    add_plugin,
    add_server_variables,
    uses_cache,
)
from dsa_indexer.warmup.facts import software_versions

CACHE_PART = "server"
GRAPH_SETTINGS = (
    "tensor_parallel",
    "pipeline_parallel",
    "data_parallel",
    "block_size",
    "num_blocks",
    "memory_share",  # it sizes the KV cache, whose shape is part of a recipe
    "max_model_len",
    "step_tokens",
    "max_num_seqs",
    "max_prefill_seqs",
    "speculative_tokens",
)
GRAPH_OPTIONS = (
    "--dtype",
    "--quantization",
    "--kv-cache-dtype",
    "--hf-overrides",
    "--enforce-eager",
    "--enable-expert-parallel",
    "--enable-prefix-caching",
    "--enable-lora",
)
GRAPH_VARIABLES = (
    "PT_HPU_LAZY_MODE",
    "VLLM_PP_LAYER_PARTITION",
    "QUANT_CONFIG",
    "VLLM_CONTIGUOUS_PA",
    "VLLM_FP32_SOFTMAX",
    "VLLM_GRAPH_RESERVED_MEM",
    BUDGET_VARIABLE,
    CROSSOVER,
    SWITCH,
)


class Server(NamedTuple):
    launch: Launch
    facts: dict[str, Any] | None
    """For the warmup cache's manifest, if the server uses the folder of `-c`."""


def prepare_server(settings: Settings, environ: Mapping[str, str], console: Console) -> Server:
    """Writes the bucket file, after everything has been checked."""
    model = read_model(settings, environ, console)
    vllm = find_vllm(environ, console)
    variables = Variables(environ, console)
    add_device_variables(variables, settings, vllm.is_fork)
    add_server_variables(variables, settings, model, console)
    if model.has_indexer and vllm.is_fork:
        console.notice("the plugin does not support Intel's fork, which will serve this model without the indexer")
    elif model.has_indexer and not add_plugin(variables):
        console.notice(f"{SWITCH} is 0, so vLLM runs its own attention")
    elif model.has_indexer:
        settings = under_plugin(settings, variables, console)
    if settings.chip and model.has_indexer and not settings.has_plugin:
        console.no_effect("C", "memory is estimated only under the plugin")
    binding = cards.select_modules(variables, settings.modules, settings.cards, console)
    command = server_command(settings, model, vllm, console)
    add_buckets(variables, settings, vllm.is_fork, console)
    _report_empty(variables, console)
    facts = _facts(settings, model, variables) if uses_cache(variables, settings) else None
    if settings.cache_dir and facts and not console.dry_run:
        settings.cache_dir.mkdir(parents=True, exist_ok=True)
    return Server(Launch(variables, binding + command), facts)


def _report_empty(variables: Variables, console: Console) -> None:
    """An empty QUANT_CONFIG turns quantization on, and an empty bucket size is a parse error."""
    for name, value in sorted(variables.merged.items()):
        if not value and (name == "QUANT_CONFIG" or BUCKET_VARIABLE.fullmatch(name)):
            console.warn(f"{name} is empty, which the server may take for a value; unset it")


def _facts(settings: Settings, model: Model, variables: Variables) -> dict[str, Any]:
    environ = variables.merged
    options = {name: [option.words for option in settings.extra.spellings(name)] for name in GRAPH_OPTIONS}
    return {
        "model": model.identity,
        "dtype": "bfloat16" if settings.dtype == "float16" else settings.dtype,
        **{name: getattr(settings, name) for name in GRAPH_SETTINGS},
        "options": {name: words for name, words in options.items() if words},
        "variables": {name: environ[name] for name in GRAPH_VARIABLES if name in environ},
        "buckets": bucket_facts(environ),
        "chip": cards.chip_name(environ),
        "software": software_versions(),
    }
