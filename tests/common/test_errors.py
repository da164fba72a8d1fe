"""Bad input gets an error that names it, before anything is written."""

import re
import subprocess
import sys

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.warmup import warm_up

FIELDS = {"num_heads": 2, "head_dim": 8, "topk": 4, "block_size": 4, "max_model_len": 16}
CONFIG = IndexerConfig(**FIELDS, max_num_batched_tokens=8, max_num_seqs=2)
FP8 = torch.float8_e4m3fn


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Step:
    def __init__(self, validate=False):
        self.indexer = Indexer(CONFIG, "cpu", validate=validate)
        self.cache = self.indexer.new_cache(4)
        self.table = ints([[0, 1]])
        self.good = self.indexer.plan([3], [6], self.table)
        self.out = torch.full((3, 4), 7, dtype=torch.int32)

    def plan(self, query_lens=(3,), seq_lens=(6,), table=None, **extra):
        return self.indexer.plan(query_lens, seq_lens, self.table if table is None else table, **extra)

    def device_plan(self, starts=(0, 3), seq_lens=(6,), table=None, **extra):
        table, bounds = self.table if table is None else table, {"num_tokens": 3, "max_query_len": 3, "max_seq_len": 8}
        return self.indexer.plan_from_device(ints(starts), ints(seq_lens), table, **{**bounds, **extra})

    def block_plan(self, blocks=(0, 1), groups=(0, 0), usage=(4, 2), slots=(5, -1, -1)):
        return self.indexer.plan_from_blocks(*map(ints, (blocks, groups, usage, slots)))

    def store(self, plan=None, k=None, cache=None):
        self.indexer.store(plan or self.good, torch.ones(3, 8) if k is None else k, cache or self.cache)

    def select(self, **changed):
        inputs = {"plan": self.good, "q": torch.ones(3, 2, 8), "weights": torch.ones(3, 2), "cache": self.cache}
        self.indexer.select(**{**inputs, "out": self.out, **changed})


ALWAYS = {
    "query_lens[0] must be between 0": lambda s: s.plan([-1]),
    "query_lens must hold integers": lambda s: s.plan([1.5]),
    "query_lens must be a flat list": lambda s: s.plan(3),
    "query_lens must be on the host": lambda s: s.plan(ints([3]).to("meta")),
    "seq_lens must be as long as query_lens (1), got 2": lambda s: s.plan([3], [6, 6]),
    "at least query_lens[0] (3), got 2": lambda s: s.plan([3], [2]),
    "at most max_model_len (16), got 17": lambda s: s.plan([3], [17]),
    "at most max_num_batched_tokens (8), got 9": lambda s: s.plan([9], [9]),
    "at most max_num_seqs (2), got 3": lambda s: s.plan([1] * 3, [1] * 3),
    "num_tokens must be between 3 and": lambda s: s.plan(num_tokens=2),
    "block_table must be a torch.Tensor": lambda s: s.plan(table=[[0, 1]]),
    "block_table must have dtype torch.int32, got torch.int64": lambda s: s.plan(table=s.table.long()),
    "block_table must be at least [1, 3] for these seq_lens, got [1, 2]": lambda s: s.plan([3], [9]),
    "block_table[0][1] must be between 0": lambda s: s.plan(table=ints([[0, -1]])),
    "block_table must name blocks below the cache's 4, got 4": lambda s: s.store(s.plan(table=ints([[0, 4]]))),
    "slot_mapping must have a slot for each of the 3 tokens, got 2": lambda s: s.plan(slot_mapping=[0, 1]),
    "slot_mapping[1] must be between -1": lambda s: s.plan(slot_mapping=[0, -2, 1]),
    "slot_mapping must be a flat list": lambda s: s.plan(slot_mapping=5),
    "slot_mapping must name slots below the cache's 20, got 20": lambda s: s.store(s.plan(slot_mapping=[0, 1, 20])),
    "query_start_loc must have shape [2], got [3]": lambda s: s.device_plan((0, 1, 3)),
    "max_seq_len must be between 1 and 16, got 17": lambda s: s.device_plan(max_seq_len=17),
    "block_table must be at least [1, 3] for max_seq_len=9": lambda s: s.device_plan(max_seq_len=9),
    "'max_query_len': 2, ": lambda s: s.device_plan(max_query_len=2, out=s.device_plan()),
    "out must have the same bounds": lambda s: s.device_plan(num_tokens=4, out=s.device_plan()),
    "block_groups must have shape [2], got [1]": lambda s: s.block_plan(groups=(0,)),
    "k must have shape [tokens, 8], got [3, 9]": lambda s: s.store(k=torch.ones(3, 9)),
    "k must have at least the plan's 3 rows, got 2": lambda s: s.store(k=torch.ones(2, 8)),
    "got torch.float64": lambda s: s.store(k=torch.ones(3, 8, dtype=torch.float64)),
    "k must be on the indexer's device, cpu, got meta": lambda s: s.store(k=torch.ones(3, 8, device="meta")),
    "cache must come from new_cache or wrap_cache": lambda s: s.store(cache=s.cache.tensors),
    "cache.keys must have shape [blocks, 4, 8]": lambda s: s.store(cache=Indexer(IndexerConfig(), "cpu").new_cache(1)),
    "plan must come from": lambda s: s.store(Indexer(IndexerConfig(**FIELDS), "cpu").plan([3], [6], s.table)),
    "plan must be a Plan": lambda s: s.select(plan=None),
    "q must have shape [tokens, 2, 8], got [3, 16]": lambda s: s.select(q=torch.ones(3, 16)),
    "weights must have shape [3, 2], got [4, 2]": lambda s: s.select(weights=torch.ones(4, 2)),
    "out must be at least [3, 4], got [3, 3]": lambda s: s.select(out=s.out[:, :3]),
    "out must not overlap itself": lambda s: s.select(out=s.out[:1].expand(3, 4)),
    "got strides (1, 1)": lambda s: s.select(out=s.out.as_strided((3, 4), (1, 1))),
    "block_stride must be between 4 and": lambda s: s.indexer.to_slots(s.good, s.out, block_stride=3),
    "got 2147483647": lambda s: s.indexer.to_slots(s.good, s.out, block_stride=2**31 - 1),
    "num_blocks must be between 1 and": lambda s: s.indexer.new_cache(0),
    "scales must be given with FP8 keys": lambda s: s.indexer.wrap_cache(s.cache.keys),
    "scales must have shape [5, 4] or [20], got [2, 4]": lambda s: s.indexer.wrap_cache(s.cache.keys, torch.ones(2, 4)),
    "pad_block must be between 0 and 4, got 5": lambda s: s.indexer.wrap_cache(*s.cache.tensors, pad_block=5),
    "keys must have shape [blocks, 4, 8]": lambda s: s.indexer.wrap_cache(
        torch.ones(2, 5, 8).to(FP8), torch.ones(2, 5)
    ),
    "buckets[1] must be between 1": lambda s: warm_up(s.indexer, s.cache, [4, 0]),
    "device must be 'auto'": lambda s: Indexer(CONFIG, "tpu"),
    "needs habana_frameworks and a Gaudi card": lambda s: Indexer(CONFIG, "hpu"),
    "'cuda:99' is not there": lambda s: Indexer(CONFIG, "cuda:99"),
    "backend must be one of 'auto', 'hpu', 'cuda', 'reference', got 'rocm'": lambda s: Indexer(CONFIG, "cpu", "rocm"),
    "max_scratch_mb must be at least": lambda s: Indexer(IndexerConfig(max_scratch_mb=0.01), "cpu"),
}

ON_REQUEST = {
    "query_start_loc[0] must be between 0 and 0, got 1": lambda s: s.device_plan((1, 3)),
    "query_start_loc[1] must be between 0 and 3, got 4": lambda s: s.device_plan((0, 4)),
    "diff(query_start_loc)[0] must be between 0 and 2, got 3": lambda s: s.device_plan(max_query_len=2),
    "seq_lens[0] must be between 0 and 8, got 9": lambda s: s.device_plan(seq_lens=(9,)),
    "at least query_lens[0] (3), got 2": lambda s: s.device_plan(seq_lens=(2,)),
    "block_table must name blocks below the cache's 4, got 9": lambda s: s.select(
        plan=s.device_plan(table=ints([[9, 1]]))
    ),
    "slots below the cache's 20, got 99": lambda s: s.store(s.device_plan(slot_mapping=ints([-1, -1, 99]))),
    "block_groups[1] must be between -1 and 2, got 3": lambda s: s.block_plan(groups=(0, 3)),
    "block_usage[0] must be between 0 and 4, got 5": lambda s: s.block_plan(usage=(5, 1)),
    "unfinished blocks": lambda s: s.block_plan(usage=(2, 2)),
    "indices[0][0] must be between -1 and 3, got 7": lambda s: s.indexer.to_slots(s.good, s.out),
}


def refused_untouched(step, message, action):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(message)):
        action(step)
    assert not step.cache.keys.float().any()
    assert (step.out == 7).all()


@pytest.mark.parametrize("message", ALWAYS)
def test_always_checked(message):
    refused_untouched(Step(), message, ALWAYS[message])


@pytest.mark.parametrize("message", ON_REQUEST)
def test_device_values_are_checked_on_request(message):
    ON_REQUEST[message](Step())  # unchecked, they still stay in bounds
    refused_untouched(Step(validate=True), message, ON_REQUEST[message])


def test_validation_passes_good_steps():
    step = Step(validate=True)
    for plan, rows in ((step.good, 3), (step.device_plan(), 3), (step.block_plan(), 1)):
        step.store(plan)
        step.select(plan=plan)
        assert (step.indexer.to_slots(plan, step.out)[:rows] >= 0).all()


def test_the_cpu_needs_neither_triton_nor_habana():
    program = """
import sys
sys.modules["triton"] = None
from dsa_indexer import Indexer, IndexerConfig
print(Indexer(IndexerConfig(), "cpu").backend)
Indexer(IndexerConfig(), "cpu", "cuda")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.stdout == "hpu\n"
    assert "the cuda back end needs Triton" in result.stderr
