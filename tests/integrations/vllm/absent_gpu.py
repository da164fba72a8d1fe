"""vLLM's own CUDA platform with the plugin in it, on a machine that has no GPU. It makes configs, and runs nothing.

A program, since vLLM settles its platform once. It reads named cases as JSON, and prints what each came to.
A case's `RELEASE` variable stands in for vLLM's version.
"""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from dsa_indexer.integrations.vllm import general_plugin, releases
from dsa_indexer.scripts.tiny_model import write_tiny_model


def pretend():
    """Returns the platform's class. Its `capability` may change between cases."""
    os.environ.update(DSA_INDEXER="1", VLLM_PLUGINS="", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1")
    for extension in ("_C_stable_libtorch", "vllm_flash_attn", "vllm_flash_attn.flash_attn_interface"):
        sys.modules[f"vllm.{extension}"] = mock.MagicMock()
    sys.modules["vllm.v1.attention.backends.mla.cutlass_mla"] = None  # importing it takes memory on the GPU
    for question in ("fp8", "block_fp8"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{question}", lambda capability: False)
    from vllm import platforms
    from vllm.platforms.cuda import CudaPlatformBase, DeviceCapability

    class AbsentGpu(CudaPlatformBase):
        capability = (9, 0)
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(*cls.capability))
        get_device_name = classmethod(lambda cls, device_id=0: "absent")
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)
        device_count = classmethod(lambda cls: 8)

    platforms._current_platform = AbsentGpu()
    return AbsentGpu


def outcome(model, arguments):
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
    from vllm.v1.attention import selector
    from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend
    from vllm.v1.kv_cache_interface import MLAAttentionSpec, get_kv_quant_mode

    from dsa_indexer.integrations.vllm.cuda import gpu

    for cached in (mqa_logits_use_mx_scales, selector._cached_get_attn_backend, gpu.has_fp8):
        cached.cache_clear()
    gpu.pretend_if_asked()
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", str(model), "--dtype", "bfloat16", *arguments.split()])
    try:
        config = EngineArgs.from_cli_args(parsed).create_engine_config()
        attention, cache_dtype = config.attention_config, config.cache_config.cache_dtype
        heads = config.model_config.get_num_attention_heads(config.parallel_config)
        with set_current_vllm_config(config):
            backend = selector.get_attn_backend(
                576, torch.bfloat16, cache_dtype, True, use_sparse=True, num_heads=heads
            )
    except ValueError as error:
        return {"error": str(error)}
    packed = {"dtype": torch.uint8, "state_content_bytes": 656, "kv_quant_mode": get_kv_quant_mode("fp8_ds_mla")}
    spec = backend.customize_spec(MLAAttentionSpec(block_size=64, num_kv_heads=1, head_size=576, **packed))
    return {
        "packed_blocks_start_on_rows": spec.get_block_stride_alignment() % 656 == 0,
        "backend": backend.get_name(),
        "has_our_kernels": backend.get_impl_cls().__module__.startswith("dsa_indexer"),
        "has_fp8": gpu.has_fp8(),
        "cache_dtype": cache_dtype,
        "logits_dtype": attention.indexer_logits_dtype,
        "shardq": attention.sparse_mla_shard_q,
        "batch_invariant": all(each.supports_batch_invariance() for each in (backend, DeepseekV32IndexerBackend)),
        "pickled_backend": pickle.dumps(attention.backend).hex(),
    }


if __name__ == "__main__":
    platform, outcomes, installed = pretend(), {}, releases.installed()
    general_plugin()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        write_tiny_model("tiny-deepseek", model)
        settings = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(
            json.dumps(settings | {"num_attention_heads": 128, "num_key_value_heads": 128})
        )
        for name, (platform.capability, arguments, variables) in json.load(sys.stdin).items():
            release = variables.get("RELEASE") or installed
            with mock.patch.dict(os.environ, variables), mock.patch.object(releases, "installed", return_value=release):
                outcomes[name] = outcome(model, arguments)
    print(json.dumps(outcomes))
