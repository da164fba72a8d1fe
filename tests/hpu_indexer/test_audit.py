"""Each rule of the audit can fail, and no step breaks one."""

import pytest
import torch

from dsa_indexer import Indexer
from dsa_indexer.checks import FP8
from dsa_indexer.hpu.indexer import selection
from dsa_indexer.warmup import warm_up
from tests.support.gaudi import steps
from tests.support.gaudi.audit import Audit, AuditError, gaudi_audit
from tests.support.gaudi.stand_in import gaudi_stand_in

VALUES, INDEX, MASK = torch.arange(8.0), steps.ints([1, 2]), torch.arange(8) > 3
FAULTS = {
    "operator": (lambda: VALUES.cummax(0), "undocumented operator"),
    "reinterpreting view": (lambda: VALUES.view(torch.int32), "undocumented operator"),
    "integer relu": (lambda: INDEX.relu(), "undocumented dtype"),
    "FP64": (lambda: VALUES.double(), "undocumented dtype"),
    "bytes": (lambda: torch.zeros(2, dtype=torch.uint8), "undocumented dtype"),
    "item": (lambda: VALUES[0].item(), "host read"),
    "branch": (lambda: bool(MASK[0]), "host read"),
    "tolist": (lambda: VALUES.tolist(), "host read"),
    "numpy": (lambda: VALUES.numpy(), "host read"),
    "cpu": (lambda: VALUES.cpu(), "host read"),
    "nonzero": (lambda: MASK.nonzero(), "host read"),
    "negative index": (lambda: VALUES.index_select(0, INDEX - 2), "index out of range"),
    "high index": (lambda: VALUES.clone().index_copy_(0, INDEX.long() + 6, VALUES[:2]), "index out of range"),
    "tensor index": (lambda: VALUES[INDEX], "indexing by a tensor"),
    "mask": (lambda: VALUES[MASK], "indexing by a tensor"),
    "assignment": (lambda: VALUES.clone().__setitem__(INDEX, VALUES[:2]), "indexing by a tensor"),
    "stable sort": (lambda: VALUES.argsort(stable=True), "stable sort"),
    "NaN scalar": (lambda: VALUES.masked_fill(MASK, torch.nan), "runs eagerly"),
    "searchsorted": (lambda: torch.searchsorted(VALUES, VALUES), "runs eagerly"),
    "topk depth": (lambda: VALUES.topk(3), "no power of two"),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_audit_catches(fault, inference):
    action, message = FAULTS[fault]
    with pytest.raises(AuditError, match=message), torch.inference_mode(inference), Audit().watching():
        action()


def test_the_audit_catches_a_new_shape_once_sealed():
    audit = Audit()
    with audit.watching():
        VALUES.abs()
        audit.seal()
        VALUES.abs()
        with pytest.raises(AuditError, match="outside the buckets"):
            VALUES[:5].abs()


def test_the_audit_reaches_into_programs_and_leaves_the_test_alone(monkeypatch):
    config = steps.small_config()
    monkeypatch.setattr(selection, "pow2_ceil", lambda k: k)
    with gaudi_stand_in(), gaudi_audit():
        indexer = Indexer(config)
        cache, plan = steps.filled_cache(indexer), indexer.plan([1], [99], steps.shuffled_table(config))
        with pytest.raises(AuditError, match="no power of two"):
            steps.run_layer(indexer, plan, cache, *steps.activations(config, 1))


@pytest.mark.parametrize(
    "overrides",
    [{}, {"cache_dtype": "bf16", "compress_ratio": 4, "num_speculative_tokens": 1, "max_scratch_mb": 0.25}],
)
def test_host_plans_pass_in_the_shapes_of_warm_up(overrides):
    config = steps.small_config(max_num_batched_tokens=16, **overrides)
    table = steps.shuffled_table(config)
    with gaudi_stand_in("GAUDI2"), gaudi_audit() as audit:
        indexer = Indexer(config)
        cache = steps.filled_cache(indexer)
        warm_up(indexer, cache)
        audit.seal()
        for *lengths, dtypes in steps.varied_steps(config, 12):
            plan = indexer.plan(*lengths, table)
            inputs = steps.activations(config, plan.padded_tokens, *dtypes)
            steps.check_layer(indexer, *lengths, table, cache, inputs, steps.run_layer(indexer, plan, cache, *inputs))
        unwarmed = indexer.plan([1], [1], table, num_tokens=3)
        with pytest.raises(AuditError, match="outside the buckets"):
            steps.run_layer(indexer, unwarmed, cache, *steps.activations(config, 3))


@pytest.mark.parametrize("budget", [8, 0.1])
@pytest.mark.parametrize(
    ("overrides", "q_dtype"), [({}, FP8), ({"cache_dtype": "bf16", "compress_ratio": 4}, torch.float16)]
)
@pytest.mark.parametrize("kind", ["device", "blocks"])
def test_device_plans_pass_in_shapes_that_follow_their_bounds(kind, overrides, q_dtype, budget):
    config = steps.small_config(max_scratch_mb=budget, **overrides)
    table = steps.shuffled_table(config)
    spoilt = table.clone()
    spoilt[:, 128:] = -1  # past every request's end
    with gaudi_stand_in(), gaudi_audit() as audit:
        indexer = Indexer(config)
        cache = steps.filled_cache(indexer)
        for query_lens, seq_lens in [([5, 1, 2], [2048, 700, 8]), ([0, 3, 0], [0, 1999, 0]), ([0, 0, 0], [0, 0, 0])]:
            if kind == "device":
                plan = indexer.plan_from_device(*steps.device_lengths(query_lens, seq_lens), spoilt, 9, 5, 2304)
            else:
                query_lens, plan = [1, 1, 1], indexer.plan_from_blocks(*steps.block_list(config, seq_lens, table, 256))
            inputs = steps.activations(config, plan.padded_tokens, q_dtype)
            results = steps.run_layer(indexer, plan, cache, *inputs)
            steps.check_layer(indexer, query_lens, seq_lens, table, cache, inputs, results)
            audit.seal()


@pytest.mark.parametrize("kind", steps.KINDS)
def test_scrambled_ties_still_go_to_the_lower_position(kind):
    config = steps.small_config()
    with gaudi_stand_in(), gaudi_audit():
        indexer = Indexer(config)
        cache = steps.filled_cache(indexer)
        cache.keys.copy_(torch.ones(cache.keys.shape))
        cache.scales.copy_(torch.randint(1, 200, cache.scales.shape, generator=torch.Generator().manual_seed(0)))
        plan = steps.make_plan(indexer, kind, [1, 1], [4096, 1500], steps.shuffled_table(config))
        q, weights = torch.ones(2, config.num_heads, config.head_dim), torch.ones(2, config.num_heads)
        steps.check_exact(indexer, plan, q, weights, cache, indexer.select(plan, q, weights, cache))


@pytest.mark.parametrize("slots", [[7, -1, -1, -1], [-1, -1, -1, -1]])
@pytest.mark.parametrize("pad_block", [None, 1])
def test_padding_writes_to_the_pad_block_or_changes_nothing(pad_block, slots):
    config = steps.small_config()
    keys, scales = torch.ones(2, 16, 16).to(FP8), torch.ones(2, 16)
    with gaudi_stand_in(), gaudi_audit():
        indexer = Indexer(config)
        plan = indexer.plan([4], [4], steps.ints([[0]]), slot_mapping=slots)
        indexer.store(plan, steps.activations(config, 4)[0], indexer.wrap_cache(keys, scales, pad_block))
    changed = ((keys.float() != 1).any(2) | (scales != 1))[:pad_block].flatten()
    assert changed.nonzero().flatten().tolist() == [slot for slot in slots if slot >= 0]
