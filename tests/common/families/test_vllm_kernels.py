"""The families and the prefill layout against vLLM's own code, its kernels in Triton's interpreter."""

import importlib
import sys
import types
from unittest import mock

import numpy as np
import pytest
import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.checks import FP8
from dsa_indexer.scripts.support.scene import Scene
from dsa_indexer.sharding.lone_rank import LoneRank

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton compiles instead"),
]


@pytest.fixture(autouse=True)
def kernels_alone(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or vLLM turns Triton off
    # A family's package imports its whole model, which needs more than a CPU has.
    for family in ("deepseek_v41", "glm5next", "step5"):
        package = types.ModuleType(f"vllm.models.{family}")
        package.__path__ = [f"{vllm('models').__path__[0]}/{family}"]
        if package.__name__ not in sys.modules:
            monkeypatch.setitem(sys.modules, package.__name__, package)


def vllm(name):
    return importlib.import_module(f"vllm.{name}")


def preset(name, backend="hpu", **fields):
    return Indexer(IndexerConfig.from_model(name, max_model_len=1024, pad=False, **fields), "cpu", backend)


@pytest.mark.parametrize("pool", [4, 16])
def test_pools_expand_as_in_glms_kernel(pool):
    scene = Scene(preset("glm-5.3-flash", topk=5, compress_ratio=pool), [150, 20]).fill()
    plan = scene.plan("host", [18, 20])
    pools = scene.indexer.select(plan, *scene.queries(38), scene.cache)
    seen = torch.tensor([seen for _, seen in scene.rows([18, 20])])
    expected = vllm("models.glm5next.nvidia.ops.kpool_compress").expand_pools_and_append_tail(pools, seen, pool)
    assert torch.equal(scene.indexer.expand_pools(plan, pools), expected)


def top_k_with_ties_reversed(scores, lengths, _, indices, k, regions):
    """Stands in for vLLM's compiled top-k. Its own kernel then settles ties."""
    indices.fill_(-1)
    for row, length in enumerate(lengths.tolist()):
        best = scores[row, :length].argsort(stable=True).flip(0)[:k]
        indices[row, : len(best)] = best


@pytest.mark.parametrize("backend", ["hpu", "cuda"])
@pytest.mark.parametrize("seq_lens", [[200, 17], [40, 9]], ids=["scored", "within top-k"])
def test_regions_equal_step5s_kernels(seq_lens, backend):
    selection = vllm("models.step5.common.ops.sparse_indexer")
    indexer = preset("step5", backend, topk=6, block_size=32)
    generator = torch.Generator().manual_seed(0)
    # Small integers: no kernel rounds them, and some scores tie.
    keys = [torch.randint(-1, 2, (length, 256), generator=generator).float() for length in seq_lens]
    keys[0][23::16] = keys[0][7]
    scene = Scene(indexer, seq_lens).fill(keys)
    q = torch.randint(-1, 2, (4, 16, 256), generator=generator).to(FP8)
    weights = torch.randint(-1, 3, (4, 16), generator=generator).float()
    plan, regions = scene.plan("host", [2, 2]), -(-seq_lens[0] // 8)
    indices = indexer.select(plan, q, weights, scene.cache)

    def eight_heads(tensor):
        return torch.cat((tensor.unflatten(1, (4, 4)), torch.zeros_like(tensor).unflatten(1, (4, 4))), 2)

    scores, metadata = vllm("models.step5.common.ops.sparse_indexer_scores").decode_summary_scores(
        eight_heads(q.view(torch.uint8)).view(FP8),
        eight_heads(weights),
        scene.cache.keys.view(torch.uint8),
        scene.table,
        torch.zeros(4, dtype=torch.int64),
        torch.tensor(seq_lens),
        regions,
        num_sms=1,
        row_groups=4,
        query_len=2,
    )
    own_scores = indexer.scores(plan, q, weights, scene.cache).flatten(0, 1)
    assert metadata.current.tolist() == plan.visible.repeat_interleave(4).tolist()
    for row, current in enumerate(metadata.current.tolist()):
        assert torch.equal(own_scores[row, :current], scores[row, :current])
    with mock.patch.object(selection, "get_indexer_topk", return_value=top_k_with_ties_reversed):
        for history_only in (True, False):
            expected = selection.select_regions(scores, metadata.current, 6, "per_row", history_only=history_only)
            assert torch.equal(indexer.format_regions(plan, indices, history_only, regions).flatten(0, 1), expected)

    paging = vllm("models.step5.nvidia.ops.sparse_prefill_pages")
    starts, _ = paging.compact_page_metadata([seen - 1 for _, seen in scene.rows([2, 2])], expected.shape[1])
    pages, query = torch.empty(int(starts[-1]), dtype=torch.int32), torch.zeros((4, 1, 16), dtype=torch.bfloat16)
    paging.fill_prefill_pages(expected[::4], scene.table, plan.request_ids, starts, pages, 32, query, query.clone(), 12)
    own_starts, own_pages = indexer.list_pages(plan, indices[:, 0] if regions > 6 else None, block_stride=12)
    assert torch.equal(own_starts, starts)
    assert torch.equal(own_pages[: len(pages)], pages)


@pytest.mark.parametrize(("ratio", "block_size"), [(1, 64), (2, 128)])
def test_v41s_writer_makes_the_same_packed_pages(ratio, block_size):
    unrestricted = {"candidate_block_size": None, "candidate_topk_blocks": None}  # keys are stored alike
    indexer = preset("deepseek-v4.1", "cuda", compress_ratio=ratio, block_size=block_size, **unrestricted)
    ours, theirs = (torch.zeros((2, 8704), dtype=torch.uint8)[:, :8448].unflatten(1, (64, 132)) for _ in range(2))
    plan = indexer.plan([6], [block_size + 3], torch.tensor([[1, 0]], dtype=torch.int32))
    # The norm leaves signs as they are, and a rotation by zero changes nothing.
    signs = torch.randn((6, 128), generator=torch.Generator().manual_seed(0)).sign().bfloat16()
    gains = torch.linspace(0.01, 3, 128).to(FP8).bfloat16()
    no_rotation = torch.cat((torch.ones(256, 32), torch.zeros(256, 32)), 1)
    positions = torch.arange(block_size - 3, block_size + 3)
    vllm("models.deepseek_v41.common.ops.indexer_k_store").indexer_k_norm_rope_store(
        signs, positions, no_rotation, gains, 0.0, theirs, plan.slots.long(), ratio, False
    )
    indexer.store(plan, signs * gains, indexer.wrap_cache(ours))
    assert theirs.any()
    assert torch.equal(ours, theirs)


class AsIfOnGpu(torch.Tensor):
    is_cuda = True  # vLLM asserts it


@pytest.mark.parametrize("backend", ["reference", "hpu"])
def test_candidate_blocks_equal_v41s_functions(backend, monkeypatch):
    theirs = vllm("model_executor.kernels.attention.dsa.candidate_blocks")
    monkeypatch.setattr(theirs, "has_deep_select", lambda: False)
    indexer = preset("deepseek-v4.1", backend, compress_ratio=1, topk=16, candidate_topk_blocks=5)
    scene = Scene(indexer, [201, 41, 17]).fill()
    plan, blocks = scene.plan("host", [2, 2, 2]), torch.empty((6, 5), dtype=torch.int32)
    source, later = scene.queries(6), scene.queries(6)
    indexer.select(plan, *source, scene.cache, candidates_out=blocks)
    indices = indexer.select(plan, *later, scene.cache, candidates=blocks)

    def packed(queries):
        """As in a prefill, a row's keys start at an offset that is no multiple of a block."""
        scores = torch.nn.functional.pad(indexer.scores(plan, *queries, scene.cache), (3, 0))
        return scores.nan_to_num(neginf=1e30).as_subclass(AsIfOnGpu)

    starts, expected = torch.full((6,), 3, dtype=torch.int32), torch.empty_like(blocks)
    theirs.select_candidate_blocks(packed(source), starts, starts + plan.visible, 5, 8, expected)
    theirs.apply_candidate_mask(logits := packed(later), starts, starts + plan.visible, expected, 8)
    assert torch.equal(blocks.sort().values, expected.sort().values)
    assert torch.equal(indices.long(), logits[:, 3:].topk(16).indices.sort().values)
    assert torch.equal(indexer.scores(plan, *later, scene.cache, blocks).isinf(), logits[:, 3:].isinf())


@pytest.mark.parametrize("shard", ["prefill", "prefill+keys"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_each_rank_holds_the_tokens_that_vllm_gives_it(ranks, shard):
    manager = vllm("v1.worker.gpu.pcp_manager").PCPManager(
        ranks, 0, torch.device("cpu"), shard == "prefill", dcp_world_size=1 if shard == "prefill" else ranks
    )
    config, random = IndexerConfig(pad=False), np.random.default_rng(0)
    for rank in range(ranks):
        indexer = Indexer(config, "cpu", group=LoneRank(rank, ranks), shard=shard)
        for _ in range(25):
            prefilling = random.random(6) < 0.6
            counts = np.where(prefilling, random.integers(0, 40, 6), random.integers(0, 3, 6))
            plan = indexer.plan(counts, counts + 5, torch.zeros((6, 1), dtype=torch.int32), prefilling=prefilling)
            segments = manager._get_rank_segments(rank, counts, prefilling, np.append(0, counts.cumsum()))
            tokens = [token for each in segments for token in range(1000)[each.global_batch_slice]]
            assert plan.token_indices.tolist() == tokens + [-1] * (plan.padded_tokens - len(tokens))
