"""The planning kernel against the arithmetic of `planning/lengths.py`."""

import mmap
import platform
import random
import sys

import pytest
import torch

from dsa_indexer import IndexerConfig
from dsa_indexer.cuda.triton import planning
from dsa_indexer.planning import lengths
from dsa_indexer.sharding.key_shard import KeyShard

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MAP_32BIT = 0x40
BROKEN = (-(2**31), -5, -1, 0, 1, 70, 5000, 2**31 - 1)


def random_step(seed, requests, broken):
    rng = random.Random(seed)
    ratio, ranks = rng.choice(((1, 1), (1, 2), (1, 3), (4, 1), (8, 1)))
    fields = {"selects": "regions"} if ratio == 8 else {}
    config = IndexerConfig(block_size=32, compress_ratio=ratio, num_speculative_tokens=rng.choice((0, 2)), **fields)
    shard = KeyShard(ranks, rng.randrange(ranks), rng.choice((1, 4, 32)))
    counts = [rng.choice((0, 1, 1, 3, 4, 30)) for _ in range(requests)]
    seq_lens = [count + rng.randrange(200) for count in counts]
    tokens, longest = max(sum(counts) + rng.choice((0, 5)), 1), max(*seq_lens, 1)
    blocks = -(-longest // (32 * ranks))

    def tensor(values, dtypes=(torch.int32, torch.int64)):
        dtype, stride = rng.choice(dtypes), rng.choice((1, 3))
        if broken and rng.random() < 0.5:
            for _ in range(2):
                beyond = (2**32 + 3, -(2**40)) if dtype == torch.int64 else ()
                values[rng.randrange(len(values))] = rng.choice(BROKEN + beyond)
        return torch.tensor(values, dtype=dtype, device=DEVICE).repeat_interleave(stride)[::stride]

    table = tensor([rng.randrange(999) for _ in range(requests * blocks)], (torch.int32,))
    table = table.view(requests, blocks) if rng.random() < 0.5 else table.view(blocks, requests).T
    mapping = tensor([rng.choice((-1, *rng.sample(range(9999), 3))) for _ in range(tokens)])
    starts = tensor(torch.tensor([0, *counts]).cumsum(0).tolist())
    bounds = tokens, rng.choice((3, 30)) if broken else 30, longest
    return lengths.DeviceLengths(config, shard, starts, tensor(seq_lens), table, rng.choice((None, mapping)), *bounds)


def assert_agree(step):
    actual, expected = planning.expand_lengths(step), lengths.expand_lengths(step)
    torch.testing.assert_close(
        *({**each._asdict(), "rows": each.rows._asdict()} for each in (actual, expected)), rtol=0, atol=0
    )


def test_sound_steps():
    for seed in range(60):
        assert_agree(random_step(seed, 1 + seed % 9, broken=False))


def test_broken_steps_agree_or_stay_in_bounds_and_store_nothing():
    compared = 0
    for seed in range(120):
        step = random_step(seed, 1 + seed % 9, broken=True)
        starts = step.query_start_loc
        # Starts that fall have no one reading, and the plain arithmetic wraps around at int32's ends.
        if (starts.long().diff() >= 0).all() and min(starts.min(), step.seq_lens.min()) > -(2**31):
            assert_agree(step)
            compared += 1
            continue
        requests, visible, slots, _ = planning.expand_lengths(step).rows
        assert ((requests >= -1) & (requests < len(step.seq_lens))).all()
        assert ((visible >= 0) & (visible <= step.max_seq_len)).all()
        assert (slots == -1).all() or (starts.clamp(min=-1).diff() >= 0).all()
    assert 40 < compared < 100


@pytest.mark.parametrize("requests", [planning.BLOCK - 1, planning.BLOCK, planning.BLOCK + 1])
def test_steps_of_many_programs(requests):
    assert_agree(random_step(requests, requests, broken=False))


@pytest.mark.skipif((DEVICE, sys.platform, platform.machine()) != ("cpu", "linux", "x86_64"), reason="needs MAP_32BIT")
def test_lengths_at_an_address_that_fits_32_bits():
    """Debian's Python has its heap there."""
    step, memory = random_step(0, 3, False), mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | MAP_32BIT)
    low = torch.frombuffer(memory, dtype=torch.int32)[:3].copy_(step.seq_lens)
    assert low.data_ptr() < 2**31
    assert_agree(step._replace(seq_lens=low))
