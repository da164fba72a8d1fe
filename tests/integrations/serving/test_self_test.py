"""The self-test passes a sound layer, and names the cause in a broken one."""

import pytest
import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu.indexer import selection
from dsa_indexer.integrations.serving import caches, self_test, start_up, trial
from dsa_indexer.integrations.serving.operands import Bucket
from dsa_indexer.platforms import Platform
from dsa_indexer.scripts.check import layer_cases
from dsa_indexer.scripts.check.subject import Subject
from dsa_indexer.scripts.support.verify import Mismatch
from tests.support.gaudi import steps
from tests.support.gaudi.stand_in import gaudi_stand_in
from tests.support.layers import BUCKETS, SHAPE, make_layer
from tests.support.multi_card import ThreadRank, on_threads

MASKED, GATHERED, DECODE = Bucket(3, 40, 3), Bucket(1, 72, 9), Bucket(4, 0, 23)


def fault(bucket, ranks=None):
    layer = make_layer(ranks)
    return self_test.find_fault(layer, bucket, trial.new_caches(layer, bucket), captured=False)


def break_ties_to_the_right(monkeypatch):
    right = selection._places

    def wrong(ranks, competing, k):
        return right(ranks + torch.arange(ranks.shape[1]) / 1024, competing, k)

    monkeypatch.setattr(selection, "_places", wrong)


@pytest.mark.parametrize("bucket", [MASKED, GATHERED, DECODE])
def test_a_wrong_tie_rule_is_named(bucket, monkeypatch):
    assert fault(bucket) is None
    break_ties_to_the_right(monkeypatch)
    assert "because other keys were selected" in fault(bucket)


def test_a_lost_write_is_named(monkeypatch):
    right = caches.write
    monkeypatch.setattr(caches, "write", lambda slots, *rest, indexer: right(slots * 0 - 1, *rest, indexer=indexer))
    assert "because the cache does not hold the step's latents" in fault(GATHERED)


def test_a_wrong_softmax_is_named(monkeypatch):
    right = Platform.fused_attention
    monkeypatch.setattr(Platform, "fused_attention", lambda self, q, *rest: right(self, 0.8 * q, *rest))
    assert "in a masked prefill of 3 x 40 tokens with 3 blocks" in fault(MASKED)
    assert "because of attention's arithmetic" in fault(MASKED)


@pytest.mark.parametrize(("name", "words"), [("add_up", "an all-reduce"), ("exchange", "an all-to-all")])
def test_a_collective_that_one_rank_receives_rounded_stops_them_all(name, words, monkeypatch):
    right = getattr(ThreadRank, name)

    def rounding(self, tensor):
        result = right(self, tensor)
        target = tensor if result is None else result
        return target.copy_(target.bfloat16()) if self.rank == 1 else target

    monkeypatch.setattr(ThreadRank, name, rounding)
    assert all(f"on rank 1, {words}" in each for each in on_threads(3, lambda ranks: fault(MASKED, ranks)))


@pytest.mark.parametrize("blocks", [3, 40])
def test_a_start_tests_the_smallest_bucket_of_each_route_and_leaves_the_caches_empty(blocks, monkeypatch):
    layer, tested, right = make_layer(), [], self_test.find_fault
    monkeypatch.setattr(self_test, "find_fault", lambda *arguments: tested.append(arguments[1]) or right(*arguments))
    layer_caches = trial.new_caches(layer, Bucket(1, 0, blocks))
    line = start_up.prove_routes(layer, dict.fromkeys([Bucket(2, 72, 9), *BUCKETS], False), layer_caches)
    assert sorted(tested) == sorted(BUCKETS)
    assert line.endswith(
        "dense decode, dense prefill, gathered decode, gathered prefill, masked decode, masked prefill"
    )
    assert not any(tensor.float().any() for tensor in layer_caches)


def test_a_start_without_warmup_is_tested_too(monkeypatch):
    layer = make_layer(num_heads=1)
    break_ties_to_the_right(monkeypatch)
    with pytest.raises(RuntimeError, match=r"self-test failed in a .* because other keys were selected"):
        start_up.prove_routes(layer, {}, trial.new_caches(layer, Bucket(1, 0, 40)))


def test_ranks_that_differ_in_their_crossover_are_refused(monkeypatch):
    def start(ranks):
        monkeypatch.setenv("DSA_INDEXER_CROSSOVER", str(64 + ranks.rank))
        start_up.make_layer(Indexer(steps.small_config()), SHAPE, ranks, 1, SHAPE.dtype)

    with gaudi_stand_in(mode="compile"), pytest.raises(ValueError, match="crossover must be the same on every rank"):
        on_threads(2, start)


@pytest.mark.parametrize("case", layer_cases.CASES[:2])
def test_check_notices_a_wrong_selection(case, monkeypatch):
    break_ties_to_the_right(monkeypatch)
    with pytest.raises(Mismatch, match="away from a plain computation"):
        case(Subject(lambda config: Indexer(config, "cpu")))


@pytest.mark.parametrize("bucket", BUCKETS)
def test_a_layer_with_first_and_recent_keys_passes(bucket):
    layer = make_layer(first_keys=3, recent_keys=9)
    assert self_test.find_fault(layer, bucket, trial.new_caches(layer, bucket), captured=False) is None
