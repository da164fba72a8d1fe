"""Agreement with outputs recorded from vLLM's own functions."""

import itertools
import json

import pytest
import torch

from dsa_indexer import (
    Indexer,
    IndexerConfig,
    kv_spans_from_batches,
    sparse_layers,
    split_indexer_prefill_chunks,
    split_prefill_chunks,
)
from dsa_indexer.sharding.lone_rank import LoneRank
from tests.support import backends
from tests.support.paths import DATA

GOLDENS = json.loads((DATA / "vllm_goldens.json").read_text())


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def small_indexer(where, case, **fields):
    config = IndexerConfig(num_heads=4, head_dim=32, topk=16, max_model_len=8192, **fields)
    if case["dcp_world"] == 1:
        return Indexer(config, **where)
    group = LoneRank(case["dcp_rank"], case["dcp_world"])
    return Indexer(config, **where, group=group, shard="keys", interleave=case["interleave"])


def plans(indexer, query_lens, seq_lens, table, slot_mapping=None):
    yield indexer.plan(query_lens, seq_lens, ints(table), slot_mapping=slot_mapping)
    yield indexer.plan_from_device(
        ints([0, *itertools.accumulate(query_lens)], indexer.device),
        ints(seq_lens, indexer.device),
        ints(table, indexer.device),
        num_tokens=sum(query_lens),
        max_query_len=max(query_lens),
        max_seq_len=max(seq_lens),
        slot_mapping=None if slot_mapping is None else ints(slot_mapping, indexer.device),
    )


def test_split_prefill_chunks():
    assert split_prefill_chunks([2, 3, 4, 2], 5) == [(0, 2), (2, 3), (3, 4)]
    assert split_prefill_chunks(torch.tensor([2, 3, 4, 2]), 5, 1) == [(1, 2), (2, 3), (3, 4)]
    assert split_prefill_chunks([5, 5, 5], 5) == [(0, 1), (1, 2), (2, 3)]
    assert split_prefill_chunks([0, 5, 0, 1], 5) == [(0, 3), (3, 4)]
    assert split_prefill_chunks([], 5) == split_prefill_chunks([9], 5, 1) == []
    with pytest.raises(ValueError, match=r"seq_lens\[1\] must be at most workspace \(5\), got 6"):
        split_prefill_chunks([1, 6], 5)


@pytest.mark.parametrize("case", GOLDENS["split_prefill_chunks"])
def test_split_indexer_prefill_chunks(case):
    arguments = (case[name] for name in ("seq_lens", "query_lens", "workspace", "max_logits_bytes", "request_offset"))
    expected = [(slice(*chunk[:2]), slice(*chunk[2:])) for chunk in case["chunks"]]
    assert split_indexer_prefill_chunks(*arguments) == expected


@pytest.mark.parametrize("case", GOLDENS["key_spans"])
def test_visible_lengths(case):
    indexer = small_indexer({"device": "cpu"}, case, compress_ratio=case["compress_ratio"])
    expected = [0] * sum(case["query_lens"])  # vLLM drops the chunks that have no keys
    for chunk in case["chunks"]:
        spans = zip(chunk["cu_seqlen_ks"], chunk["cu_seqlen_ke"], strict=True)
        expected[chunk["token_start"] : chunk["token_end"]] = [end - first for first, end in spans]
    for plan in plans(indexer, case["query_lens"], case["seq_lens"], [[0] * 32] * len(case["seq_lens"])):
        assert plan.visible[: len(expected)].tolist() == expected


@pytest.mark.parametrize(
    "case", [case for case in GOLDENS["key_spans"] if case["compress_ratio"] == case["dcp_world"] == 1]
)
def test_kv_spans_from_batches(case):
    starts = torch.tensor([0, *itertools.accumulate(case["query_lens"])])
    for chunk in case["chunks"]:
        first, stop = chunk["req_start"], chunk["req_start"] + chunk["num_reqs"]
        spans = kv_spans_from_batches(starts[first : stop + 1] - starts[first], case["seq_lens"][first:stop], "cpu")
        rows = slice(chunk["token_start"] - starts[first], chunk["token_end"] - starts[first])
        assert [span[rows].tolist() for span in spans] == [chunk["cu_seqlen_ks"], chunk["cu_seqlen_ke"]]
        assert {span.dtype for span in spans} == {torch.int32}


@pytest.mark.parametrize("case", GOLDENS["compressed_slot_mapping"])
def test_stored_slots(case):
    ratio = case["compress_ratio"]
    indexer = small_indexer({"device": "cpu"}, case, compress_ratio=ratio, block_size=ratio * case["rows_per_page"])
    token_slots = [0 if valid else -1 for valid in case["token_slot_valid"]]
    for mapping in (token_slots, case["slots"]):
        for plan in plans(indexer, case["query_lens"], case["seq_lens"], case["block_table"], mapping):
            assert plan.slots[: len(mapping)].tolist() == case["slots"]


@pytest.mark.parametrize("where", backends.ALL)
@pytest.mark.parametrize("case", GOLDENS["index_to_global_slot"])
def test_to_slots(case, where):
    indexer = small_indexer(where, case, block_size=case["block_size"])
    table = case["block_table"]
    query_lens = [case["req_ids"].count(request) for request in range(len(table))]
    longest = len(table[0]) * case["block_size"] * case["dcp_world"]
    for plan in plans(indexer, query_lens, [longest] * len(table), table):
        indices = ints(case["indices"], indexer.device)
        assert indexer.to_slots(plan, indices, case["block_stride_rows"]).tolist() == case["slots"]
        indexer.to_slots(plan, indices, case["block_stride_rows"], out=indices)
        assert indices.tolist() == case["slots"]


@pytest.mark.parametrize("case", GOLDENS["dcp_local_seq_lens"])
def test_local_lengths(case):
    requests = len(case["seq_lens"])
    for rank in range(case["dcp_world"]):
        indexer = small_indexer({"device": "cpu"}, {**case, "dcp_rank": rank})
        for plan in plans(indexer, [1] * requests, case["seq_lens"], [[0] * 64] * requests):
            assert plan.visible[:requests].tolist() == [lengths[rank] for lengths in case["local_lens"]]


@pytest.mark.parametrize("case", GOLDENS["shared_layers"])
def test_shared_layers(case):
    layers = sparse_layers(case["config"])
    assert [number for number, layer in layers.items() if layer.indices_from != number] == case["shared"]
