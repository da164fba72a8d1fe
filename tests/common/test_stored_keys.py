"""A value on the device that is out of range, and so goes unchecked, changes no stored key."""

import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from tests.support import backends

LIMITS = {"block_size": 16, "max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 2}
WRAPS = 1 << 32


def on_device(indexer, length, table=(0, 1, 2), max_seq_len=48, slot=None):
    def tensor(values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=indexer.device)

    slots = None if slot is None else tensor([slot])
    return indexer.plan_from_device(
        tensor([0, 1]), tensor([length]), tensor([table], torch.int32), 1, 1, max_seq_len, slots
    )


FAULTS = {
    "a length past its bound": lambda indexer: on_device(indexer, 41, max_seq_len=32),
    "a length that wraps": lambda indexer: on_device(indexer, WRAPS + 5),
    "a negative length": lambda indexer: on_device(indexer, -7),
    "a block past the cache": lambda indexer: on_device(indexer, 41, (0, 1, 99)),
    "a negative block": lambda indexer: on_device(indexer, 41, (0, 1, -2)),
    "a block whose slot wraps": lambda indexer: on_device(indexer, 41, (0, 1, WRAPS // 16)),
    "a slot past the cache": lambda indexer: on_device(indexer, 41, slot=9999),
    "a slot that wraps": lambda indexer: on_device(indexer, 41, slot=WRAPS + 5),
    "a given slot that wraps": lambda indexer: indexer.plan_from_slots(torch.tensor([WRAPS], device=indexer.device)),
}


@pytest.mark.parametrize("where", backends.ALL)
@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_written(fault, where):
    indexer = Indexer(IndexerConfig(num_heads=32, head_dim=128, topk=8, **LIMITS), **where)
    cache, keys = (
        indexer.new_cache(3),
        torch.randn(41, 128, generator=torch.Generator().manual_seed(0)).to(indexer.device),
    )
    indexer.store(indexer.plan([40], [40], torch.tensor([[0, 1, 2]], dtype=torch.int32)), keys[:40], cache)
    before = cache.keys[:3].float()
    indexer.store(FAULTS[fault](indexer), keys[40:], cache)
    assert torch.equal(cache.keys[:3].float(), before)
    indexer.store(on_device(indexer, 41), keys[40:], cache)
    assert not torch.equal(cache.keys[:3].float(), before)


def test_step5s_outputs_can_be_edited():
    indexer = Indexer(IndexerConfig.from_model("step5", max_model_len=4096), "cpu")
    plan = indexer.plan([1], [20], torch.tensor([[0]], dtype=torch.int32))
    history = indexer.select(plan, torch.ones(1, 16, 256), torch.ones(1, 16), indexer.new_cache(1))
    for output in (history, indexer.format_regions(plan, history), *indexer.list_pages(plan)):
        assert not output.zero_().any()
