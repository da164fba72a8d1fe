"""Runs vllm-gaudi's own source on the CPU, with the stand-in for a card, and prints what a tiny model generates.

    python -m tests.integrations.vllm.gaudi.real_server CHECKOUT MODEL MODE OPTIONS

The source is read with "cpu" in place of its device's name. The vLLM that it was written for must be importable.
OPTIONS are further arguments of `vllm.LLM`, as JSON. With torchrun's variables set, this is one of several ranks.
"""

import importlib.machinery
import json
import os
import random
import re
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch

from dsa_indexer import Indexer
from tests.support.gaudi import runner_metadata
from tests.support.gaudi.stand_in import ROOT, gaudi_stand_in

ENTRY_POINTS = """
[vllm.platform_plugins]
hpu = vllm_gaudi:register
[vllm.general_plugins]
01.hpu_custom_utils = vllm_gaudi:register_utils
02.hpu_custom_ops = vllm_gaudi:register_ops
03.hpu_custom_models = vllm_gaudi:register_models
"""
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_BUILD": "1.24.0.0",
    "VLLM_PROMPT_BS_BUCKET_MAX": "2",
    "VLLM_PROMPT_USE_FUSEDSDPA": "false",
    "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": "8",  # so that a prefill loops
    "DSA_INDEXER_MIN_SAVED_PAIRS": "1",  # and is divided among ranks
    "DSA_INDEXER_CROSSOVER": "256",
}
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
    r"list\(range\(total_tokens\)\)": "[0] * total_tokens",  # warmup's prompts outgrow a tiny vocabulary
    r"(?m)^    register_model\(\)": "    import vllm_gaudi.models.deepseek_v2",  # others need torchvision
    r"(?m)^        apply_model_specific_patches\(self\)": "",  # likewise; none is for these models
}
TOPK = 128  # one block, so that some buckets are dense
BUCKETS = "([1, 2], 128, 0)\n(1, 256, [0, 4])\n(1, 128, [1, 4])\n(1, 1, 1)\n(4, 1, [4, 16])\n"
NEW_TOKENS = 8


def plain_experts(hidden_states, expert_routing_table, router_weights, w12, w3, experts_min, **unused):
    """The card's fused operator, with every token through every expert."""
    total = torch.zeros_like(hidden_states)
    for number, (gate_up, down) in enumerate(zip(w12, w3, strict=True)):
        gate, up = (hidden_states @ gate_up.T).chunk(2, -1)
        share = (router_weights * (expert_routing_table == experts_min + number)).sum(-1, keepdim=True)
        total = total + share.to(total.dtype) * ((torch.nn.functional.silu(gate) * up) @ down.T)
    return total


def prompts():
    """Rounds of them. Chunks leave unaligned contexts, short prompts share a batch, and two hit a prefix."""
    rng = random.Random(0)
    first = [[rng.randrange(256) for _ in range(length)] for length in (70, 45, 500, 333)]
    return first, [first[1][::-1]], [first[3][:140] + first[1]], [first[2][:300] + first[0]]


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


def complete_the_bridge():
    """What vllm-gaudi needs of it, beyond what the back end does."""
    space, nothing = types.SimpleNamespace, lambda *_, **__: None
    additions = {
        "torch": {"torch": torch},
        "torch.hpu": {
            "mem_get_info": lambda: (64 << 20, 128 << 20),
            "random": space(manual_seed_all=nothing),
            "Stream": type("Stream", (), {}),
            "Event": type("Event", (), {}),
        },
        "torch.hpex.kernels": {
            "apply_rotary_pos_emb": rotate,
            "RotaryPosEmbeddingMode": space(BLOCKWISE="halves", PAIRWISE="pairs"),
        },
        "torch.hpex.normalization": {
            "FusedRMSNorm": space(apply=lambda x, weight, eps: torch.rms_norm(x, weight.shape, weight, eps))
        },
        "torch.utils.experimental": {
            "_data_ptr": torch.Tensor.data_ptr,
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


def serve(card, model, mode, options):
    from vllm import LLM, SamplingParams
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    with mock.patch.object(type(current_platform), "device_type", "hpu"):  # by which our plugin knows it
        load_general_plugins()
    registry._run_in_subprocess = lambda inspect_model: inspect_model()  # a subprocess would lack the stand-in
    ranks, observer = int(os.environ.get("WORLD_SIZE", 1)), Observer()
    defaults = {
        "dtype": "float32",
        "skip_tokenizer_init": True,
        "enforce_eager": mode == "eager",
        "max_model_len": 640,
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
        "async_scheduling": False,
        "tensor_parallel_size": ranks,
        "distributed_executor_backend": "uni" if ranks == 1 else "external_launcher",
    }
    llm = LLM(model, **defaults | options)
    observer.start(llm.llm_engine.model_executor.driver_worker.worker)
    warmed = programs_compiled(), card.captures, len(card.recipes)
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=0, ignore_eos=True, detokenize=False)
    requests = [
        {
            "tokens": [*result.prompt_token_ids, *output.token_ids],
            "logprobs": [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)],
            "cached": result.num_cached_tokens,
        }
        for batch in prompts()
        for result in llm.generate([{"prompt_token_ids": tokens} for tokens in batch], sampling, use_tqdm=False)
        for output in result.outputs
    ]
    return {
        "requests": requests,
        "prefills": observer.prefills,
        "routes": sorted(observer.routes),
        "selections": observer.selections,
        "warmed": warmed,
        "in all": (programs_compiled(), card.captures, len(card.recipes)),
        "replays": card.replays,
        "pinned bytes": card.pinned_bytes,
    }


def programs_compiled():
    """Each of our programs has a code object of its own, in the runner's file."""
    from torch._dynamo.convert_frame import output_codes

    return sum(code().co_filename.endswith("hpu_indexer/runner.py") for code in output_codes.seen if code())


class Observer:
    """Notes each step's route, each prefill's lengths, and each selection as (keys seen, positions chosen)."""

    def __init__(self):
        self.prefills, self.routes, self.selections = [], set(), []
        select = Indexer.select

        # An operator, so that compiled and replayed graphs call it too.
        @torch.library.custom_op("dsa_tests::note", mutates_args=())
        def note(indices: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
            rows = zip(visible.tolist(), indices.tolist(), strict=False)
            self.selections += [(seen, chosen) for seen, chosen in rows if seen > TOPK]
            return indices.clone()

        note.register_fake(lambda indices, visible: indices.new_empty(indices.shape))

        def noting(indexer, plan, *operands):
            indices = select(indexer, plan, *operands)
            return indices if indices.is_meta else note(indices, plan.visible)

        Indexer.select = noting

    def start(self, worker):
        self.selections.clear()
        execute = worker.model_runner._execute_model_generic

        def noting(tokens, positions, metadata, *args, **kwargs):
            step = runner_metadata.as_step(metadata)
            self.routes.add(f"{worker._step.layer.choose(step.bucket)} {type(step).__name__.lower()}")
            if metadata.is_prompt:
                self.prefills.append([metadata.seq_lens_tensor.tolist(), metadata.context_lens_tensor.tolist()])
            return execute(tokens, positions, metadata, *args, **kwargs)

        worker.model_runner._execute_model_generic = noting


def main(checkout, model, mode, options):
    torch.plain_experts = plain_experts
    bridge = "lazy" if mode == "lazy" else "compile"
    with tempfile.TemporaryDirectory() as folder, gaudi_stand_in(mode=bridge) as card:
        package = Path(folder, "vllm_gaudi-0.dist-info")
        package.mkdir()
        (package / "METADATA").write_text("Name: vllm-gaudi\nVersion: 0\n")
        (package / "entry_points.txt").write_text(ENTRY_POINTS)
        Path(folder, "buckets").write_text(BUCKETS)
        sys.path.append(folder)
        os.environ.update(SETTINGS, VLLM_BUCKETING_FROM_FILE=f"{folder}/buckets", VLLM_CACHE_ROOT=folder)
        complete_the_bridge()
        rewrite_on_import(checkout)
        print("RESULT", json.dumps(serve(card, model, mode, json.loads(options))))


if __name__ == "__main__":
    main(*sys.argv[1:])
