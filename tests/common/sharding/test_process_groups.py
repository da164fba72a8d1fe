"""Real Gloo processes on loopback: one start of four, which also work in pairs."""

import datetime
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

from dsa_indexer import Indexer
from dsa_indexer.warmup import warm_up
from tests.support.multi_card import SHARDS, assert_equal_one_card, serve, sharded, small_config

pytestmark = pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="needs Linux's loopback interface")

CPU = {"device": "cpu"}
CONFIGS = {2: small_config(compress_ratio=2, topk=4), 4: small_config()}


def error_of(action):
    try:
        action()
    except (TypeError, ValueError) as error:
        return str(error)
    return "no error"


def disagreements(rank, group):
    config, odd, table = small_config(), rank == 2, torch.zeros((1, 8), dtype=torch.int32)
    checked = sharded(config, CPU, group, "keys", validate=True)
    actions = {
        "config": lambda: sharded(small_config(topk=5 if odd else 6), CPU, group, "keys"),
        "shard": lambda: sharded(config, CPU, group, "heads" if odd else "keys"),
        "failure": lambda: sharded(config, CPU, group, "keys", emulate_fp8=odd),
        "buckets": lambda: warm_up(checked, checked.new_cache(1), [3 + odd]),
        "bad buckets": lambda: warm_up(checked, checked.new_cache(1), [0 if odd else 3]),
        "bad table": lambda: checked.plan([2], [9], table - int(odd)),
        "step": lambda: checked.plan([2], [9 + odd], table),
    }
    return {name: error_of(action) for name, action in actions.items()}


def as_arrays(results):
    """Tensors would travel as shared memory, which their process must outlive."""
    return [[tensor.numpy() for tensor in step] for step in results]


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout=limit, world_size=4, rank=rank)
    try:
        groups = {2: dist.new_subgroups(2, timeout=limit)[0], 4: dist.group.WORLD}
        results = disagreements(rank, groups[4])
        for size, group in groups.items():
            for shard in SHARDS:
                results[size, shard] = as_arrays(serve(sharded(CONFIGS[size], CPU, group, shard)))
        dist.barrier()
        return results
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dsa_indexer.warmup", "pytest"])  # one import of PyTorch, not four
    with ProcessPoolExecutor(4, context) as pool:
        return list(pool.map(run_rank, range(4), [tmp_path_factory.mktemp("gloo") / "store"] * 4, timeout=300))


def test_every_mode_equals_one_card_and_disagreeing_ranks_all_get_an_error(by_rank):
    for size, config in CONFIGS.items():
        expected = serve(Indexer(config, **CPU))
        for shard in SHARDS:
            results = [[list(map(torch.from_numpy, step)) for step in own[size, shard]] for own in by_rank]
            for first in range(0, 4, size):
                assert_equal_one_card(results[first : first + size], expected, shard)
    for own in by_rank:
        assert own["config"] == "topk must be the same on every rank, got 6 on rank 0 and 5 on rank 2"
        assert own["shard"] == "shard must be the same on every rank, got 'keys' on rank 0 and 'heads' on rank 2"
        assert "'success' on rank 0 and \"emulate_fp8 applies to the cuda back end alone" in own["failure"]
        assert own["buckets"] == "buckets must be the same on every rank, got [3] on rank 0 and [4] on rank 2"
        assert "'success' on rank 0 and 'buckets[0] must be between 1" in own["bad buckets"]
        assert "'success' on rank 0 and 'block_table[0][0] must be between 0" in own["bad table"]
        assert own["step"] == "seq_lens must be the same on every rank, got [9] on rank 0 and [10] on rank 2"


OUTLIVES_ITS_GROUP = """
import atexit, pathlib, sys

def count_threads():
    print(sum("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")))

atexit.register(count_threads)  # first, so that it runs last
import torch.distributed as dist
from dsa_indexer import Indexer, IndexerConfig

dist.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=1, rank=0)
indexer = Indexer(IndexerConfig(max_model_len=256), "cpu", group=dist.group.WORLD, shard="rows")
count_threads()
dist.destroy_process_group()
"""


def test_an_indexer_leaves_no_thread_of_a_destroyed_group_to_abort_the_exit(tmp_path):
    command = [sys.executable, "-c", OUTLIVES_ITS_GROUP, tmp_path / "store"]
    printed = subprocess.check_output(command, cwd=tmp_path, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, text=True)
    in_use, at_exit = map(int, printed.splitlines()[-2:])
    assert in_use > 0
    assert at_exit == 0
