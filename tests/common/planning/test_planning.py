import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.planning.chunking import Chunk, chunk_requests
from dsa_indexer.planning.host import checked_step
from tests.support import backends

requests = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 700)), min_size=1, max_size=8)
ratios = st.sampled_from([1, 2, 4, 32, 128])


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@given(requests, ratios, st.integers(0, 5))
def test_rows_follow_the_definition(lengths, ratio, spare):
    indexer = Indexer(IndexerConfig(compress_ratio=ratio, block_size=256), "cpu")
    query_lens, seq_lens = [rows for rows, _ in lengths], [rows + context for rows, context in lengths]
    table = torch.randperm(3 * len(lengths), dtype=torch.int32).view(-1, 3)
    expected = []
    for request, (rows, context) in enumerate(lengths):
        for position in range(context, context + rows):
            slot = int(table[request, position // 256]) * (256 // ratio) + position % 256 // ratio
            expected.append((request, (position + 1) // ratio, -1 if (position + 1) % ratio else slot))
    expected += [(-1, 0, -1)] * (spare + 1)

    starts = ints([0, *itertools.accumulate(query_lens)])
    for plan in (
        indexer.plan(query_lens, seq_lens, table, len(expected)),
        indexer.plan_from_device(starts, ints(seq_lens), table, len(expected), 40, 768),
    ):
        assert list(zip(plan.request_ids.tolist(), plan.visible.tolist(), plan.slots.tolist(), strict=True)) == expected


def test_a_block_list_in_any_order():
    """Under vllm-gaudi's contiguous paging the list is in physical order, and usage is in the model's dtype."""
    indexer = Indexer(IndexerConfig(topk=8, block_size=4), "cpu")
    usage = torch.tensor([2, 1, 4, 4, 4], dtype=torch.bfloat16)
    plan = indexer.plan_from_blocks(
        torch.arange(5), torch.tensor([0, -1, 1, 0, 0]), usage, torch.tensor([[1], [11], [20]])
    )
    assert (plan.visible.tolist(), plan.slots.tolist(), plan.request_ids.tolist()) == (
        [10, 4, 0],
        [1, 11, -1],
        [0, 1, -1],
    )
    assert indexer.to_slots(plan, ints([[0, 4, 9], [3, -1, -1], [0, 0, 0]])).tolist() == [
        [12, 16, 1],
        [11, -1, -1],
        [-1] * 3,
    ]


def test_a_plan_keeps_its_own_copy_of_its_inputs():
    indexer = Indexer(IndexerConfig(block_size=4), "cpu")
    table, slots = ints([[5, 6]]), ints([21])
    plans = [
        indexer.plan([1], [6], table, slot_mapping=slots),
        indexer.plan_from_device(ints([0, 1]), ints([6]), table, 1, 1, 8, slots),
    ]
    table.zero_(), slots.zero_()
    for plan in plans:
        assert (plan.slots.tolist(), indexer.to_slots(plan, ints([[5]])).tolist()) == ([21], [[25]])


@given(requests, ratios, st.integers(800, 20000))
def test_chunks_cover_each_row_once_within_the_budget(lengths, ratio, budget):
    step = checked_step(IndexerConfig(), [rows for rows, _ in lengths], [sum(pair) for pair in lengths])
    chunks = chunk_requests(step, ratio, lambda keys: budget // (keys + 1))
    visible = [(context + row + 1) // ratio for rows, context in lengths for row in range(rows)]
    assert [row for chunk in chunks for row in range(chunk.first_row, chunk.stop_row)] == list(range(len(visible)))
    for first, stop, keys in chunks:
        assert keys == max(visible[first:stop])
        assert (stop - first) * (keys + 1) <= budget
    cuts = {chunk.first_row for chunk in chunks}
    for first, rows, length in zip(*step, strict=True):
        if rows * (length // ratio + 1) <= budget:
            assert not cuts & set(range(first + 1, first + rows)), "a request that fits was cut"


def test_requests_are_grouped_and_budgets_count_compressed_keys():
    step = checked_step(IndexerConfig(), [2, 3, 0, 9, 1], [100, 80, 900, 200, 40])
    assert chunk_requests(step, 1, lambda keys: 600 // max(keys, 1)) == [
        Chunk(0, 5, 100),
        Chunk(5, 8, 194),
        Chunk(8, 11, 197),
        Chunk(11, 14, 200),
        Chunk(14, 15, 40),
    ]
    assert chunk_requests(step, 4, lambda keys: 750 // max(keys, 1)) == [Chunk(0, 15, 50)]


@pytest.mark.parametrize("where", [backends.HPU_ON_GPU, backends.CUDA])
@pytest.mark.parametrize("ratio", [1, 4])
def test_tables_and_slots_on_the_device_give_the_same_plan(ratio, where):
    indexer = Indexer(IndexerConfig(compress_ratio=ratio, block_size=16), **where)
    table, mapping = ints([[5, 6, -9], [9, 9, 9], [2, 0, 7]]), torch.tensor([98, 99, -1, 3, 113, 114, 115, 8, 8])
    for slots in (None, mapping, mapping[:7]):
        expected = Indexer(indexer.config, "cpu").plan([3, 1, 3], [21, 0, 36], table, 8, slots)
        for table_device, slot_device in itertools.product(("cpu", "cuda"), repeat=2):
            given = None if slots is None else slots.to(slot_device)
            plan = indexer.plan([3, 1, 3], [21, 0, 36], table.to(table_device), 8, given)
            assert [row.tolist() for row in plan.rows] == [row.tolist() for row in expected.rows]
