"""Loads vllm-gaudi's own source on the CPU, with "cpu" in place of its device's name and the stand-in for a card."""

import contextlib
import importlib.machinery
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.support.gaudi.stand_in import ROOT

ENTRY_POINTS = """
[vllm.platform_plugins]
hpu = vllm_gaudi:register
[vllm.general_plugins]
01.hpu_custom_utils = vllm_gaudi:register_utils
02.hpu_custom_ops = vllm_gaudi:register_ops
03.hpu_custom_models = vllm_gaudi:register_models
"""
REWRITES = {
    r"""(["'])hpu\1""": '"cpu"',
    r"""(["'])hccl\1""": '"gloo"',
    r"torch\.ops\.hpu\.mixture_of_experts\(": "torch.plain_experts(",
    r'dispatch_key: str = "HPU"': 'dispatch_key: str = "CPU"',
    r'device_config.device_type == "cpu"': "device_config is None",
    r"in \(torch.float16, torch.float32\)": "is torch.float16",  # FP32 lets a comparison be tight
    r"HPU_TORCH_DTYPE_TO_STR_DTYPE\[self.kv_cache_dtype\]": '"auto"',
    r"not is_fake_hpu\(\):(\s+block_mapping = )": r"False:\1",  # the CPU's one_hot refuses -1
    r"(align_and_pad\((token_positions|contents.token_ids), .*)repeat\(-1\)": r"\1repeat(0)",  # as do its lookups
    r"(pad_list\(list\((srcs|dsts)\), .*)repeat\(-1\)": r"\1repeat(0)",  # and its swaps
    r"(== parallel_config.world_size) \* parallel_config.data_parallel_size": r"\1",  # torchrun counts all ranks
    r"(cache.index_(copy_|select)\(0, (slot_mapping|blocks))": r"\1 % len(cache)",  # and its own caches
    r"list\(range\(total_tokens\)\)": "[0] * total_tokens",  # warmup's prompts outgrow a tiny vocabulary
    r"(?m)^    register_model\(\)": "    import vllm_gaudi.models.deepseek_v2",  # others need torchvision
    r"(?m)^        apply_model_specific_patches\(self\)": "",  # likewise; none is for these models
}


def plain_experts(hidden_states, expert_routing_table, router_weights, w12, w3, experts_min, **unused):
    """The card's fused operator, with every token through every expert."""
    total = torch.zeros_like(hidden_states)
    for number, (gate_up, down) in enumerate(zip(w12, w3, strict=True)):
        gate, up = (hidden_states @ gate_up.T).chunk(2, -1)
        share = (router_weights * (expert_routing_table == experts_min + number)).sum(-1, keepdim=True)
        total = total + share.to(total.dtype) * ((torch.nn.functional.silu(gate) * up) @ down.T)
    return total


def rewrite_on_import(checkout):
    class Loader(importlib.machinery.SourceFileLoader):
        def get_code(self, name):
            source = Path(self.path).read_text()
            for pattern, replacement in REWRITES.items():
                source = re.sub(pattern, replacement, source)
            return compile(source, self.path, "exec", dont_inherit=True)

    class Finder:
        @staticmethod
        def find_spec(name, path=None, target=None):
            if name.partition(".")[0] != "vllm_gaudi":
                return None
            spec = importlib.machinery.PathFinder.find_spec(name, path or [checkout])
            if spec and spec.origin:
                spec.loader = Loader(name, spec.origin)
            return spec

    sys.meta_path.insert(0, Finder)


def rotate(x, cos, sin, positions, offset, mode):
    if mode == "halves":
        turned = torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * cos + turned * sin


class Finished:
    """A stream or an event, on a device that does everything at once."""

    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = record = synchronize = query = elapsed_time = lambda *_: 1


class CardIsTheCpu(TorchFunctionMode):
    """For Neural Compressor, which chooses its operators by the device's name and so cannot be rewritten."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, (str, torch.device)) and str(value) in ("hpu", "hpu:0") else value

        return function(*map(moved, args), **{name: moved(value) for name, value in (kwargs or {}).items()})


def complete_the_bridge():
    """What vllm-gaudi needs of it, beyond what the back end does."""
    space, nothing = types.SimpleNamespace, lambda *_, **__: None
    additions = {
        "torch": {"torch": torch},
        "torch.core": {"hpu_inference_set_env": nothing, "hpu_initialize": nothing},
        "torch.hpu": {
            "memory_stats": dict,
            "mem_get_info": lambda: (64 << 20, 128 << 20),
            "random": space(manual_seed_all=nothing),
            "Stream": Finished,
            "Event": Finished,
            "current_stream": Finished,
            "stream": contextlib.nullcontext,
        },
        "torch.hpex.kernels": {
            "fp8_fused_sdpa": nothing,
            "apply_rotary_pos_emb": rotate,
            "RotaryPosEmbeddingMode": space(BLOCKWISE="halves", PAIRWISE="pairs"),
        },
        "torch.hpex.normalization": {
            "FusedRMSNorm": space(apply=lambda x, weight, eps: torch.rms_norm(x, weight.shape, weight, eps))
        },
        "torch.utils.experimental": {
            "_data_ptr": torch.Tensor.data_ptr,
            "_set_is_dynamic_quantization": nothing,
            "_get_device_type": lambda: 3,
            "synDeviceType": space(synDeviceGaudi2=2, synDeviceGaudi3=3),
        },
    }
    for name, contents in additions.items():
        parent, _, child = f"{ROOT}.{name}".rpartition(".")
        module = sys.modules.setdefault(f"{ROOT}.{name}", types.ModuleType(f"{ROOT}.{name}"))
        vars(module).update(contents, __path__=[])
        setattr(sys.modules[parent], child, module)
    torch.hpu = sys.modules[f"{ROOT}.torch.hpu"]
    for name in ("", ".torch"):
        sys.modules[ROOT + name].__spec__ = importlib.machinery.ModuleSpec(ROOT + name, None)


def install(checkout, folder):
    """Within `gaudi_stand_in`. The vLLM that `checkout` was written for must be importable."""
    package = Path(folder, "vllm_gaudi-0.dist-info")
    package.mkdir()
    (package / "METADATA").write_text("Name: vllm-gaudi\nVersion: 0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    sys.path.append(folder)
    torch.plain_experts, torch.Event = plain_experts, Finished
    complete_the_bridge()
    rewrite_on_import(checkout)
    if os.environ.get("QUANT_CONFIG"):
        CardIsTheCpu().__enter__()

    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    with mock.patch.object(type(current_platform), "device_type", "hpu"):  # by which our plugin knows it
        load_general_plugins()
    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # a subprocess would lack the stand-in
