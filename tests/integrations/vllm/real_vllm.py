"""vLLM's own config, layers and metadata in this process, with the CUDA adapter in Triton's interpreter.

Import it only where vLLM is installed. As a module, it rewrites the recording:
python -m tests.integrations.vllm.real_vllm
"""

import copy
import functools
import itertools
import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch

from dsa_indexer.scripts.tiny_model import write_tiny_model
from tests.integrations.vllm.recorded import (
    BLOCK_TABLE,
    MAX_TOKENS,
    PAGE_KEYS,
    RECORDING,
    REQUESTS,
    SCENARIOS,
    WIDTH,
    common_fields,
)

os.environ.update(DSA_INDEXER="1", DSA_INDEXER_CPU="1", TRITON_INTERPRET="1")
os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")

from vllm.engine.arg_utils import EngineArgs
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.indexer import (
    DeepseekV4IndexerBackend,
    DeepseekV32IndexerBackend,
    DeepseekV32IndexerMetadataBuilder,
)
from vllm.v1.attention.ops import shardq
from vllm.v1.kv_cache_interface import MLAAttentionSpec

load_general_plugins()
_folder = tempfile.TemporaryDirectory()
MODEL = Path(_folder.name, "model")
write_tiny_model("tiny-deepseek", MODEL)


def engine_config(**options):
    limits = {"max_model_len": 256, "max_num_batched_tokens": MAX_TOKENS, "max_num_seqs": REQUESTS}
    return EngineArgs(model=str(MODEL), **{**limits, **options}).create_engine_config()


@functools.cache
def _config(max_model_len, drafts):
    speculation = {"method": "ngram", "num_speculative_tokens": drafts} if drafts else None
    return engine_config(max_model_len=max_model_len, speculative_config=speculation)


def config_of(scenario):
    config = copy.deepcopy(_config(scenario.max_model_len, scenario.drafts))
    config.attention_config.sparse_mla_shard_q = True
    config.attention_config.sparse_mla_shard_q_min_tokens = 1
    config.parallel_config.tensor_parallel_size = 1 if scenario.rank is None else 2
    return config


def builder_of(scenario, config=None, stock=False):
    """The one that the back end names, which is ours, or else vLLM's own."""
    spec = MLAAttentionSpec(
        block_size=PAGE_KEYS * scenario.ratio,
        num_kv_heads=1,
        head_size=132,
        dtype=torch.uint8,
        tokens_per_state=scenario.ratio,
    )
    backend = DeepseekV32IndexerBackend if scenario.ratio == 1 else DeepseekV4IndexerBackend
    stock_type = functools.partial(DeepseekV32IndexerMetadataBuilder, block_table_width=WIDTH)
    builder_type = stock_type if stock else backend.get_builder_cls()
    builder = builder_type(spec, ["layer"], config or config_of(scenario), torch.device("cpu"))
    builder.use_shardq = scenario.rank is not None
    return builder


def runner_fields(scenario, query_lens, seq_lens):
    block_size = PAGE_KEYS * scenario.ratio
    slots = [
        int(BLOCK_TABLE[request, position // block_size]) * block_size + position % block_size
        for request, (rows, length) in enumerate(zip(query_lens, seq_lens, strict=True))
        for position in range(length - rows, length)
    ]
    padding = [0] * (REQUESTS - len(seq_lens) if scenario.graph_tokens else 0)
    # The host assumes that every draft of the last step was accepted.
    bounds = [
        min(length + scenario.drafts * (rows <= 1 + scenario.drafts), scenario.max_model_len)
        for rows, length in zip(query_lens, seq_lens, strict=True)
    ]
    return {
        "query_start_loc": [0, *itertools.accumulate(query_lens + padding)],
        "seq_lens": seq_lens + padding,
        "seq_lens_upper_bound": bounds + padding,
        "slot_mapping": slots + [-1] * ((scenario.graph_tokens or 0) - len(slots)),
    }


def _as_rank(rank):
    return mock.patch.object(shardq, "get_tp_group", return_value=SimpleNamespace(world_size=2, rank_in_group=rank))


def build(scenario, builder, query_lens, seq_lens):
    common = CommonAttentionMetadata(**common_fields(runner_fields(scenario, query_lens, seq_lens)))
    with _as_rank(scenario.rank):
        return builder.build(0, common)


def record_step(scenario, query_lens, seq_lens):
    """A step, and what vLLM's own builder makes of it."""
    record = runner_fields(scenario, query_lens, seq_lens)
    metadata = build(scenario, builder_of(scenario, stock=True), query_lens, seq_lens)
    if scenario.rank is not None:
        split = metadata.prefill.shardq_split
        with _as_rank(scenario.rank):
            record["share"] = [split.num_decode_tokens, split.local_token_ids.tolist()]
    return {**record, "key_slots": metadata.slot_mapping.tolist(), "rows": rows_of(metadata)}


def rows_of(metadata):
    """Each row of the index buffer as vLLM's kernels read it: its token, the keys it sees and its first block."""
    rows = []
    if decode := metadata.decode:
        for lengths, count, blocks in zip(decode.seq_lens, decode.decode_lens, decode.block_table, strict=True):
            rows += [(int(visible), int(blocks[0])) for visible in lengths[:count]]
    for chunk in metadata.prefill.chunks if metadata.prefill else ():
        assert chunk.token_start == len(rows)
        requests = chunk.token_to_seq[chunk.cu_seqlen_ks.long()]
        visible = chunk.cu_seqlen_ke - chunk.cu_seqlen_ks
        rows += zip(visible.tolist(), chunk.block_table[requests.long(), 0].tolist(), strict=True)
    gathered = metadata.prefill and metadata.prefill.shardq_gather_indices
    tokens = range(len(rows)) if gathered is None else gathered.tolist()
    return [[token, visible, block if visible else 0] for token, (visible, block) in zip(tokens, rows, strict=True)]


def record(scenario):
    return [record_step(scenario, *step) for step in scenario.steps]


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(record(scenario))}" for name, scenario in SCENARIOS.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
