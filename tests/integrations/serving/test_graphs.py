"""The layer in a card's graphs: what they compile, what they keep, and what they replay."""

import datetime
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist

from dsa_indexer.hpu import gaudi
from dsa_indexer.integrations.serving import self_test, trial
from dsa_indexer.integrations.serving.collectives import Collectives
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.sharding.ranks import GroupRanks
from tests.support.gaudi.audit import gaudi_audit
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.layers import BUCKETS, make_layer, require_right, run, serve


def capture_then_replay(layer, bucket, card):
    """Captures while nothing executes, as vllm-gaudi's warmup does."""
    caches = trial.new_caches(layer, bucket)
    first = trial.Trial(layer, bucket, caches, 0).inputs()
    graph = gaudi.as_hpu_graph(lambda *tensors: run(layer, first.with_changing(tensors)))
    with card.compile_only():
        graph(*first.changing())
    for seed in (1, 2):
        made_up = trial.Trial(layer, bucket, caches, seed)
        require_right(made_up, graph(*made_up.inputs().changing()))


@pytest.mark.parametrize("bucket", BUCKETS)
def test_a_replay_is_right_and_its_graph_keeps_nothing(bucket):
    with gaudi_stand_in() as card:
        capture_then_replay(make_layer(max_scratch_mb=0.2), bucket, card)
    assert (card.captures, card.replays, card.pinned_bytes) == (1, 2, 0)


@pytest.mark.parametrize(
    ("mode", "bucket"),
    [
        *(("lazy", bucket) for bucket in BUCKETS),
        *(
            pytest.param("compile", bucket, marks=[pytest.mark.slow] * (route != "gathered"))
            for bucket, route in BUCKETS.items()
        ),
    ],
)
def test_a_warmup_that_executes_nothing_leaves_nothing_to_compile(mode, bucket):
    with gaudi_stand_in(mode=mode) as card:
        layer = make_layer(compile=mode == "compile")
        first, second = (trial.Trial(layer, bucket, trial.new_caches(layer, bucket), seed) for seed in (0, 1))
        for_warmup, for_serving = first.inputs(), second.inputs()
        card.launch()
        with card.compile_only():
            run(layer, for_warmup)
        warmed = card.compilations
        require_right(second, run(layer, for_serving))
    assert card.compilations == warmed
    assert (card.backend_compilations > 0) == (mode == "compile")


@pytest.mark.slow
def test_buckets_share_the_programs_that_select():
    with gaudi_stand_in(mode="compile"):
        layer = make_layer(compile=True)
        caches = trial.new_caches(layer, Bucket(1, 0, 50))
        for bucket in (Bucket(1, 16, 20), Bucket(2, 16, 20), Bucket(1, 16, 21), Bucket(1, 32, 19)):
            made_up = trial.Trial(layer, bucket, caches, 0)
            require_right(made_up, run(layer, made_up.inputs()))
    heights = [key[-1][0][0][0] for key in layer._resources.runner._graphs if key[0].__name__ == "select_piece"]
    assert sorted(heights) == [16, 32]


def through_a_gather(collectives, words):
    """A sum as vllm-gaudi's `all_gather` would make it."""
    return collectives.ranks.gather(words[None]).sum(0)


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timeout=datetime.timedelta(seconds=60), world_size=2, rank=rank)
    try:
        with gaudi_stand_in() as card:
            layer = make_layer(GroupRanks(dist.group.WORLD))
            for bucket in BUCKETS:
                with gaudi_audit():
                    serve(layer, bucket)
                capture_then_replay(layer, bucket, card)
            pinned, masked = card.pinned_bytes, Bucket(3, 40, 3)
            faults = [self_test.find_fault(layer, masked, trial.new_caches(layer, masked), captured=True)]
            right = Collectives.sum
            Collectives.sum = lambda *arguments: (through_a_gather if card.capturing else right)(*arguments)
            faults.append(self_test.find_fault(layer, masked, trial.new_caches(layer, masked), captured=True))
        return pinned, faults
    finally:
        dist.destroy_process_group()


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="needs Linux's loopback interface")
def test_two_ranks_replay_their_collectives_and_a_stale_one_is_caught(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(run_rank, range(2), [tmp_path / "store"] * 2))
    for pinned, (sound, stale) in results:
        assert (pinned, sound) == (0, None)
        assert "an HPU graph's replay with new inputs is" in stale
