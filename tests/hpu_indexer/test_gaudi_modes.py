"""The back end on the stand-in: what it chooses, what it compiles, and what its graphs may not disturb."""

import pytest
import torch

from dsa_indexer import Indexer, SparseAttention
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.gaudi import current_device
from dsa_indexer.scripts.support.memory import peak_scratch
from dsa_indexer.warmup import warm_up
from tests.support.gaudi import steps
from tests.support.gaudi.stand_in import MODES, gaudi_stand_in


@pytest.mark.parametrize(
    ("mode", "compile", "words"),
    [
        ("lazy", None, "lazy mode with HPU graphs on GAUDI3"),
        ("lazy", False, "lazy mode on GAUDI3"),
        ("compile", None, "torch.compile with hpu_backend on GAUDI3"),
        ("compile", False, "eager PyTorch on GAUDI3"),
    ],
)
def test_auto_takes_gaudi_in_the_bridges_mode(mode, compile, words):
    with gaudi_stand_in(mode=mode):
        indexer = Indexer(steps.small_config(), "auto", compile=compile)
        assert current_device() == torch.device("hpu", 0)
    assert indexer.backend == "hpu"
    assert indexer.reason.startswith("Gaudi is available")
    assert indexer.reason.endswith(words)


def test_a_bridge_without_a_card_is_passed_over_or_named():
    with gaudi_stand_in(cards=0):
        assert not Indexer(steps.small_config(), "auto", "reference").reason.startswith("Gaudi is available")
        with pytest.raises(RuntimeError, match="finds no card"):
            Indexer(steps.small_config(), "hpu")


def test_a_chip_without_fp8_is_sent_to_bf16():
    with gaudi_stand_in("GAUDI"):
        with pytest.raises(ValueError, match="use 'bf16'"):
            Indexer(steps.small_config())
        assert Indexer(steps.small_config(cache_dtype="bf16")).reason.endswith("on GAUDI")


@pytest.mark.parametrize("scale_format", ["ue8m0", "fp32"])
@pytest.mark.parametrize(("chip", "maximum"), [("GAUDI2", 240), ("GAUDI2C", 240), ("GAUDI3", 448)])
def test_keys_fill_the_chips_fp8_range_and_no_more(chip, maximum, scale_format):
    config = steps.small_config(scale_format=scale_format)
    k = torch.zeros(3, config.head_dim)
    k[:, 0] = torch.tensor([448.0, 240.0, 0.0])
    q = torch.full((3, config.num_heads, config.head_dim), 448.0)
    with gaudi_stand_in(chip):
        indexer = Indexer(config)
        cache, plan = indexer.new_cache(1), indexer.plan([3], [3], steps.ints([[0]]))
        indexer.store(plan, k, cache)
        scores = indexer.scores(plan, q, torch.ones(3, config.num_heads), cache)
    assert indexer.fp8_max == cache.keys.float().max() == maximum
    torch.testing.assert_close(scores[2], config.num_heads * 448 * k[:, 0], rtol=1e-6, atol=0)


@pytest.mark.parametrize("kind", steps.KINDS)
@pytest.mark.parametrize(("chip", "cache_dtype"), [("GAUDI2", "fp8"), ("GAUDI3", "fp8"), ("GAUDI2", "bf16")])
def test_results_match_the_reference(chip, cache_dtype, kind):
    config = steps.small_config(cache_dtype=cache_dtype)
    lengths = [1, 1, 1, 1] if kind == "blocks" else [21, 1, 0, 3], [3000, 4096, 70, 9]
    table = steps.shuffled_table(config)
    with gaudi_stand_in(chip):
        indexer = Indexer(config)
        cache, plan = steps.filled_cache(indexer), steps.make_plan(indexer, kind, *lengths, table)
        inputs = steps.activations(config, plan.padded_tokens)
        results = steps.run_layer(indexer, plan, cache, *inputs)
        steps.check_exact(indexer, plan, *inputs[1:], cache, results[0])
    steps.check_layer(indexer, *lengths, table, cache, inputs, results)


@pytest.mark.parametrize(
    ("mode", "compile", "overrides"),
    [
        ("lazy", None, {}),
        ("lazy", None, {"cache_dtype": "bf16", "compress_ratio": 4, "num_speculative_tokens": 2, "max_num_seqs": 2}),
        ("lazy", None, {"max_model_len": 12, "max_num_batched_tokens": 8}),
        ("lazy", False, {"max_scratch_mb": 0.2, "max_num_batched_tokens": 8}),
        ("compile", False, {"max_num_batched_tokens": 8}),
    ],
)
def test_nothing_compiles_after_warm_up(mode, compile, overrides):
    config = steps.small_config(**overrides)
    table = steps.shuffled_table(config)
    with gaudi_stand_in("GAUDI2", mode) as card:
        indexer = Indexer(config, compile=compile)
        caches = [steps.filled_cache(indexer, layer) for layer in range(2)]
        warm_up(indexer, caches[0], [6])
        warmed = gaudi.compilations(), card.captures
        for number, (*lengths, dtypes) in enumerate(steps.varied_steps(config, 24)):
            total = 6 if sum(lengths[0]) in (5, 6) else None
            plan = indexer.plan(*lengths, table, total)
            if number % 2:
                plan = indexer.plan(*lengths, table, total, slot_mapping=plan.slots)
            for cache in caches:
                inputs = steps.activations(config, plan.padded_tokens, *dtypes, seed=number)
                results = steps.run_layer(indexer, plan, cache, *inputs)
            indexer.to_slots(plan, results[0], block_stride=100 + number)
            gaudi.synchronize()
            assert (gaudi.compilations(), card.captures) == warmed, (lengths, dtypes)
            steps.check_layer(indexer, *lengths, table, cache, inputs, results)


def test_the_counter_sees_the_operators_between_programs():
    """Rows that are not padded leave every program's shape as it was."""
    config = steps.small_config()
    with gaudi_stand_in() as card:
        indexer = Indexer(config)
        cache, plan = steps.filled_cache(indexer), indexer.plan([5], [100], steps.shuffled_table(config))
        steps.run_layer(indexer, plan, cache, *steps.activations(config, plan.padded_tokens))
        compilations, captures = gaudi.compilations(), card.captures
        steps.run_layer(indexer, plan, cache, *steps.activations(config, 5))
        assert card.captures == captures
        assert gaudi.compilations() > compilations


@pytest.mark.parametrize("kind", ["device", "blocks"])
@pytest.mark.parametrize("mode", MODES)
def test_device_plans_start_no_graph_of_their_own(mode, kind):
    config = steps.small_config()
    with gaudi_stand_in(mode=mode) as card:
        indexer = Indexer(config)
        plan = steps.make_plan(indexer, kind, [1, 1], [900, 40], steps.shuffled_table(config))
        indices, _ = steps.run_layer(indexer, plan, steps.filled_cache(indexer), *steps.activations(config, 2))
    assert (indices >= 0).all()
    assert card.mark_steps == card.captures == card.backend_compilations == 0


def test_caches_plans_and_results_survive_replays():
    config = steps.small_config()
    table = steps.shuffled_table(config)
    # Alike in shape, so that the second step replays the graphs that the first captured.
    steps_taken = [(([7, 1], [2000, 300]), table[:2]), (([1, 7], [330, 1900]), table[2:])]
    with gaudi_stand_in() as card:
        indexer = Indexer(config)
        caches = [steps.filled_cache(indexer, layer) for layer in range(2)]
        plans = [indexer.plan(*lengths, rows) for lengths, rows in steps_taken]
        planned = [tensor for plan in plans for tensor in (*plan.rows, plan.block_table, *plan.schedule.tensors)]
        before = [tensor.clone() for tensor in planned]
        done = []
        for cache in caches:
            for plan, (lengths, rows) in zip(plans, steps_taken, strict=True):
                inputs = steps.activations(config, plan.padded_tokens, torch.float32, torch.float32, seed=len(done))
                done.append((*lengths, rows, cache, inputs, steps.run_layer(indexer, plan, cache, *inputs)))
    assert card.replays > card.captures
    assert all(map(torch.equal, planned, before))
    for seed, layer in enumerate(done):
        assert all(map(torch.equal, layer[-2], steps.activations(config, 8, torch.float32, torch.float32, seed)))
        steps.check_layer(indexer, *layer)
    for seed, cache in enumerate(caches):
        changed = (cache.keys.float() != steps.filled_cache(indexer, seed).keys.float()).any(2)
        assert changed[: cache.num_blocks].sum() == 16


def test_a_callers_hpu_graph_replays_a_device_plan():
    config = steps.small_config()
    table = steps.shuffled_table(config)
    with gaudi_stand_in() as card:
        indexer = Indexer(config)
        cache = steps.filled_cache(indexer)

        def layer(starts, seq_lens, *inputs):
            return steps.run_layer(
                indexer, indexer.plan_from_device(starts, seq_lens, table, 16, 9, 2048), cache, *inputs
            )

        graph = gaudi.as_hpu_graph(layer)
        for seed, lengths in enumerate([([9, 1, 6], [2048, 30, 6]), ([0, 2, 0], [0, 1500, 0])]):
            inputs = steps.activations(config, 16, seed=seed)
            results = graph(*steps.device_lengths(*lengths), *inputs)
            steps.check_layer(indexer, *lengths, table, cache, inputs, results)
        assert (card.captures, gaudi.compilations()) == (1, 1)


def test_the_cards_memory_counters_give_the_peak():
    with gaudi_stand_in():
        indexer = Indexer(steps.small_config())
        assert gaudi.peak_memory_during(lambda: torch.zeros(1000)) == 4000
        assert peak_scratch(indexer, indexer.reserve) == 8 << 20


@pytest.mark.parametrize("kind", ["device", "blocks"])
def test_a_callers_hpu_graph_keeps_no_result_of_selection_or_attention(kind):
    config = steps.small_config(max_scratch_mb=0.1)
    table, lengths = steps.shuffled_table(config), ([30, 2] if kind == "device" else [1, 1], [900, 40])
    with gaudi_stand_in() as card:
        indexer = Indexer(config)
        cache, attention = steps.filled_cache(indexer), SparseAttention(indexer, 3, 16, 8, 0.3)
        latents = torch.randn(cache.scales.numel(), 24)

        def layer(q, *inputs):
            _, slots = steps.run_layer(indexer, steps.make_plan(indexer, kind, *lengths, table), cache, *inputs)
            return attention(q, latents, slots).sum()

        gaudi.as_hpu_graph(layer)(torch.randn(sum(lengths[0]), 3, 24), *steps.activations(config, sum(lengths[0])))
    assert (card.captures, card.pinned_bytes) == (1, 0)
