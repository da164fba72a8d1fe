"""The vLLM plugin's entry points. vLLM calls them in every process, so with the switch off they import nothing."""

import os
from collections.abc import Mapping
from importlib.util import find_spec

SWITCH = "DSA_INDEXER"
CPU_SWITCH = "DSA_INDEXER_CPU"
PLUGIN_NAME = "dsa_indexer"
CPU_PLATFORM = "dsa_indexer.integrations.vllm.cpu.platform.RehearsalPlatform"


def general_plugin() -> None:
    """Puts the indexer into the platform that vLLM chose."""
    if not is_on(SWITCH):
        return
    from vllm.platforms import current_platform

    kind = type(current_platform)
    name = f"{kind.__module__}.{kind.__qualname__}"
    if name == CPU_PLATFORM:
        from dsa_indexer.integrations.vllm import cpu

        cpu.install()
    elif current_platform.is_cuda():
        from dsa_indexer.integrations.vllm import cuda

        cuda.install()
    elif current_platform.is_out_of_tree() and current_platform.device_type == "hpu":
        from dsa_indexer.integrations.vllm import gaudi

        gaudi.install()
    else:
        hint = "; VLLM_TARGET_DEVICE=cpu keeps this package's CPU platform out" if current_platform.is_cpu() else ""
        raise RuntimeError(f"{SWITCH} needs vLLM on CUDA, with vllm-gaudi or on a CPU, got the platform {name}{hint}")


def platform_plugin() -> str | None:
    """Offers the CPU platform where it is asked for, or where vLLM has no accelerator."""
    if not is_on(SWITCH):
        return None
    if not find_spec("vllm_gaudi"):
        from dsa_indexer.integrations.vllm.attention_name import registered

        registered()  # `LLM` reads its `attention_config` before it loads the general plugins
    if not is_on(CPU_SWITCH) and _has_accelerator():
        return None
    # vLLM's own Triton kernels run in the interpreter. It keeps Triton on without a driver only if no GPU is visible.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    return CPU_PLATFORM


def is_on(name: str, environ: Mapping[str, str] = os.environ) -> bool:
    value = environ.get(name) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"{name} must be 0 or 1, got {value!r}")
    return value == "1"


def _has_accelerator() -> bool:
    if find_spec("vllm_gaudi"):
        return True
    from vllm.platforms import builtin_platform_plugins

    return any(detect() for name, detect in builtin_platform_plugins.items() if name != "cpu")
