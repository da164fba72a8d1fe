"""Holds a launch to what the plugin serves, before the weights load or any file is written."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from dsa_indexer import checks
from dsa_indexer.families.model_config import PRESETS
from dsa_indexer.integrations.vllm import SWITCH
from dsa_indexer.integrations.vllm.gaudi import limits
from dsa_indexer.scripts.launcher import capacity
from dsa_indexer.scripts.launcher.console import Console
from dsa_indexer.scripts.launcher.memory import launch_demand
from dsa_indexer.scripts.launcher.settings import Settings, read_count
from dsa_indexer.scripts.launcher.variables import Variables


def under_plugin(settings: Settings, variables: Variables, console: Console, must_fit: bool = True) -> Settings:
    """Checks the launch and cuts its pipeline. The settings that it returns are those to design buckets for."""
    config = settings.model_files.config
    try:
        _check(config, settings, variables, console)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{error}. With {SWITCH}=0, vLLM runs its own attention instead") from None
    demand = config and launch_demand(config, settings, variables, _stage_layers(config, settings, variables))
    if demand:
        blocks = capacity.most_blocks(demand, settings, variables.inherited, console, must_fit)
    else:
        blocks = None
        console.notice("memory is not estimated, since no config gives the size of these weights")
        if settings.chip:
            console.no_effect("C", "memory is not estimated")
    return dataclasses.replace(settings, has_plugin=True, estimated_blocks=blocks)


def _check(config: Mapping[str, Any] | None, settings: Settings, variables: Variables, console: Console) -> None:
    stages, extra = settings.pipeline_parallel, settings.extra
    presets = [name for name in PRESETS if name in settings.model_name]
    if model := config or (presets and PRESETS[max(presets, key=len)]):  # a name tells the family, but not the layers
        limits.check(limits.Launch(model, {}))
    if stages > 1 and config:
        variables.default(limits.PARTITION, ",".join(map(str, limits.pipeline_cut(config, stages))))
    elif stages > 1:
        console.warn(f"without the model's config, {limits.PARTITION} is neither chosen nor checked")
    launch = limits.Launch(
        config,
        variables.merged,
        block_size=settings.block_size,
        cache_dtype=settings.cache_dtype,
        drafter=settings.drafter,
        has_lora=bool(extra.switch("--enable-lora")),
        has_connector=any(map(extra.find, ("--kv-transfer-config", "--kv-offloading-size"))),
        pipeline_parallel=stages,
        decode_context_parallel=_size(settings, "--decode-context-parallel-size"),
        prefill_context_parallel=_size(settings, "--prefill-context-parallel-size"),
        worker_cls=extra.value("--worker-cls") or "auto",
        compiled=not (extra.switch("--enforce-eager") or variables.is_lazy),
    )
    limits.check(launch)


def _size(settings: Settings, option: str) -> int:
    return read_count(f"{option} in -e", settings.extra.value(option) or "1", checks.INT32_MAX)


def _stage_layers(config: Mapping[str, Any], settings: Settings, variables: Variables) -> list[int]:
    if settings.pipeline_parallel == 1:
        return limits.pipeline_cut(config, 1)
    return [int(size) for size in variables.merged[limits.PARTITION].split(",")]
