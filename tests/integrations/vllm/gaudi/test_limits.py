"""Pipeline cuts, and the settings that only go wrong together."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsa_indexer.integrations.vllm.gaudi.limits import PARTITION, Launch, check, pipeline_cut


def model(pattern):
    return {"model_type": "glm_moe_dsa", "num_hidden_layers": len(pattern), "index_topk_pattern": pattern}


@given(st.text("FS", max_size=20), st.integers(1, 6))
def test_every_stage_of_a_cut_starts_by_selecting(rest, stages):
    pattern = "F" + rest
    if stages > pattern.count("F"):
        with pytest.raises(ValueError, match="each needs an indexer"):
            pipeline_cut(model(pattern), stages)
        return
    sizes = pipeline_cut(model(pattern), stages)
    assert (len(sizes), sum(sizes), min(sizes) > 0) == (stages, len(pattern), True)
    assert {pattern[start] for start in itertools.accumulate(sizes[:-1], initial=0)} == {"F"}
    check(Launch(model(pattern), {PARTITION: ",".join(map(str, sizes))}, pipeline_parallel=stages))


@pytest.mark.parametrize(
    ("environ", "more", "message"),
    [
        ({}, {}, f"set {PARTITION}=2,4"),
        ({PARTITION: "1,5"}, {}, f"set {PARTITION}=2,4"),
        ({PARTITION: "2,3"}, {}, "must list 2 sizes that add up to 6"),
        ({PARTITION: "2;4"}, {}, "must list 2 sizes that add up to 6"),
        ({PARTITION: "2,4"}, {"drafter": "mtp"}, "drafts with pipeline parallelism"),
        ({PARTITION: "2,4"}, {"has_connector": True}, "offloading with pipeline parallelism"),
        ({"VLLM_HPU_HETERO_KV_LAYOUT": "true"}, {"pipeline_parallel": 1}, "KV transfer from other devices"),
        ({}, {"drafter": "ngram", "has_lora": True, "pipeline_parallel": 1}, "drafts with LoRA"),
    ],
)
def test_refusals(environ, more, message):
    with pytest.raises(ValueError, match=message):
        check(Launch(model("FSFSSF"), environ, **{"pipeline_parallel": 2} | more))


def test_candidate_blocks_are_refused_by_name():
    blocks = {"candidate_source_layer_id": 0, "candidate_block_size": 8, "candidate_topk_blocks": 2048}
    with pytest.raises(ValueError, match="does not support candidate_topk_blocks=2048"):
        check(Launch(model("FF") | blocks, {}))
