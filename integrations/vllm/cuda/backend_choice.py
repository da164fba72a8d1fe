"""Decides where this package's attention serves: where it is asked for, and where vLLM has none."""

from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from dsa_indexer.integrations.vllm.attention_name import NAME, registered

CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8_ds_mla")

logger = init_logger("vllm.dsa_indexer")


def install() -> None:
    ours = registered()
    platform = type(current_platform)
    stock_choice = platform.get_attn_backend_cls

    def get_attn_backend_cls(selected: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
        wanted = attn_selector_config
        is_open = selected is None and wanted.use_mla and wanted.use_sparse
        if is_open and not platform.get_valid_backends(platform.get_device_capability(), wanted, num_heads)[0]:
            logger.info_once(f"vLLM has no sparse attention for this GPU and these settings: using {NAME}")
            selected = ours
        return stock_choice(selected, wanted, num_heads)

    platform.get_attn_backend_cls = staticmethod(get_attn_backend_cls)
