"""Decides where this package's attention serves: where it is asked for, where vLLM has none, and where it is faster."""

from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from dsa_indexer.integrations.vllm import releases
from dsa_indexer.integrations.vllm.attention_name import NAME, registered
from dsa_indexer.integrations.vllm.cuda import gpu

CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8_ds_mla")
HOPPER, HOPPER_BACKENDS = (9, 0), ("FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE")
FASTER_HEADS, FASTER_WIDTH = 16, 512 + 64  # the layers for which the kernels were timed: the most heads, and a row

logger = init_logger("vllm.dsa_indexer")


def install() -> None:
    ours = registered()
    platform = type(current_platform)
    stock_choice = platform.get_attn_backend_cls

    def get_attn_backend_cls(selected: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
        wanted = attn_selector_config
        if selected is not None or not (wanted.use_mla and wanted.use_sparse):
            return stock_choice(selected, wanted, num_heads)
        capability = platform.get_device_capability()
        stock_has_none = not platform.get_valid_backends(capability, wanted, num_heads)[0]
        if stock_has_none and _accepts(ours, capability, wanted):  # or else vLLM says why it has none
            logger.info_once(f"vLLM has no sparse attention for this GPU and these settings: using {NAME}")
            return stock_choice(ours, wanted, num_heads)
        path = stock_choice(None, wanted, num_heads)
        backend = resolve_obj_by_qualname(path)
        if backend.get_name() in HOPPER_BACKENDS and _has_faster_steps(wanted, num_heads):
            from dsa_indexer.integrations.vllm.cuda import faster_steps

            return faster_steps.derive_from(backend)
        return path

    platform.get_attn_backend_cls = staticmethod(get_attn_backend_cls)


def _accepts(backend: Any, capability: Any, wanted: Any) -> bool:
    return not backend.get_class().validate_configuration(device_capability=capability, **wanted._asdict())


def _has_faster_steps(wanted: Any, num_heads: int | None) -> bool:
    if releases.is_later():  # no self-test reaches inside its back ends
        return False
    is_plain = not (wanted.use_dcp or wanted.use_pcp or wanted.use_hisparse or wanted.has_sliding_window)
    is_timed = wanted.head_size == FASTER_WIDTH and num_heads is not None and num_heads <= FASTER_HEADS
    return gpu.capability() == HOPPER and is_plain and is_timed
