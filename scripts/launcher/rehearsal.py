"""`-R`: the same scheduler and the Gaudi programs, in vLLM on this machine's CPU."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from dsa_indexer import __version__
from dsa_indexer.budget import BUDGET_VARIABLE
from dsa_indexer.integrations.vllm import CPU_SWITCH, PLUGIN_NAME, SWITCH
from dsa_indexer.scripts import tiny_model
from dsa_indexer.scripts.launcher.arguments import rehearsal_command
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.extra_args import ExtraArgs
from dsa_indexer.scripts.launcher.installed import find_vllm
from dsa_indexer.scripts.launcher.launch import Launch
from dsa_indexer.scripts.launcher.model import read_model
from dsa_indexer.scripts.launcher.server import Server
from dsa_indexer.scripts.launcher.settings import DEFAULT_HOST, Settings
from dsa_indexer.scripts.launcher.variables import ALLOWED_PLUGINS, Variables, add_plugin, user_cache

DEFAULT_MODEL = "tiny-deepseek"
GAUDI_ONLY_FLAGS = "mdqpngulcsfXCBT"
DEFAULTS = {
    CPU_SWITCH: "1",
    ALLOWED_PLUGINS: PLUGIN_NAME,  # vLLM takes one platform plugin, and vllm-gaudi may be installed
    "VLLM_HOST_IP": DEFAULT_HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
}


def with_default_model(flags: dict[str, list[str]]) -> dict[str, list[str]]:
    named = flags.get("w", [""])[-1] or ExtraArgs(flags.get("e", ())).find("--model")
    return flags if named else {**flags, "w": [DEFAULT_MODEL]}


def prepare_rehearsal(settings: Settings, environ: Mapping[str, str], console: Console) -> Server:
    """Writes the tiny model, after everything has been checked."""
    if (copies := settings.pipeline_parallel * settings.data_parallel) > 1:
        raise ValueError(f"with -R the pipeline- and data-parallel sizes must be 1, got {copies}")
    tiny = settings.model if settings.model in tiny_model.FAMILIES and not Path(settings.model).exists() else None
    if not tiny and not read_model(settings, environ, console).has_indexer:
        raise ValueError(
            f"-R needs a model with an indexer, or {' or '.join(tiny_model.FAMILIES)}; got {settings.model}"
        )
    for letter in GAUDI_ONLY_FLAGS:
        if letter in settings.given:
            console.no_effect(letter, "-R runs on a CPU")
    variables = Variables(environ, console)
    for name, value in DEFAULTS.items():
        variables.default(name, value)
    if not add_plugin(variables) or not variables.is_on(CPU_SWITCH):
        raise ValueError(f"-R needs the plugin's CPU platform, so {SWITCH} and {CPU_SWITCH} must be 1 or unset")
    if settings.cards > 1:
        variables.default("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # vLLM would want a NUMA node for each worker
    if settings.scratch_mb:
        variables.for_flag("M", BUDGET_VARIABLE, str(settings.scratch_mb))
    vllm = find_vllm(environ, console)
    if tiny:
        folder = user_cache(environ) / f"{tiny}-{__version__}"
        settings = dataclasses.replace(settings, model=str(folder))
        if not folder.exists() and console.dry_run:
            console.notice(f"a launch would first write {tiny} to {folder}")
        elif not folder.exists():
            console.notice(f"writing {tiny}, with random weights, to {folder}")
            tiny_model.write_tiny_model(tiny, folder)
    command = rehearsal_command(settings, vllm, console)
    if tiny and not settings.extra.mentions("--served-model-name"):
        command += ["--served-model-name", tiny]
    return Server(Launch(variables, command), facts=None)
