"""The installed vLLM plays a later release, as it is and with changes."""

import importlib
from unittest import mock

import pytest
import torch

from dsa_indexer.integrations.vllm import cpu, cuda, releases, signatures
from tests.integrations.vllm.recorded import SCENARIOS, SIZE, TOPK

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("in-process")]

REFUSAL = r"(?s)does not fit vLLM 0\.99\.0\. Install vLLM 0\.35 or 0\.36, or unset DSA_INDEXER.*"


@pytest.fixture(autouse=True)
def real(monkeypatch):
    real = importlib.import_module("tests.integrations.vllm.real_vllm")
    importlib.import_module("vllm.models.deepseek_v32.attention")  # or it would keep the function restored below
    from dsa_indexer.integrations.vllm import seams

    monkeypatch.setattr(releases, "version", lambda name: "0.99.0")
    monkeypatch.setattr(seams, "_adapters", {})
    monkeypatch.setattr(seams.stock, "sparse_attn_indexer", seams.STOCK_FUNCTION)
    return real


def build_layers(real):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

    config = real.config_of(SCENARIOS["mixed"])
    with set_current_vllm_config(config):
        for name in ("first", "second"):
            cache = DeepseekV32IndexerCache(SIZE + 4, torch.uint8, name, config.cache_config)
            SparseAttnIndexer(cache, SIZE, "ue8m0", TOPK, SIZE, 256, 256, None)


@pytest.mark.parametrize("group", ["INDEXER", "PLATFORM", "V32_LAYER"])
def test_the_signatures_are_those_of_the_installed_release(group):
    assert signatures.check(getattr(signatures, group)) is None


@pytest.mark.parametrize("host", [cpu, cuda])
def test_every_changed_seam_is_named_as_the_plugin_loads(monkeypatch, host):
    from vllm.model_executor.layers import sparse_attn_indexer as layer
    from vllm.v1.attention.ops import pcp, shardq

    monkeypatch.setattr(
        layer.SparseAttnIndexer, "forward_cuda", lambda self, hidden_states, q_quant, k, weights, new=0: 0
    )
    monkeypatch.delattr(layer, "has_deep_gemm")
    monkeypatch.setattr(shardq, "build_shardq_split", lambda common_attn_metadata, vllm_config, required: None)
    monkeypatch.delattr(pcp, "maybe_gather_indexer_k")
    changes = "forward_cuda must take.*lacks has_deep_gemm.*build_shardq_split must take.*gather_indexer_k is missing"
    with pytest.raises(RuntimeError, match=REFUSAL + changes):
        host.install.__wrapped__()


def test_a_release_that_fits_runs_with_one_notice(real):
    from dsa_indexer.integrations.vllm import seams

    with mock.patch.object(seams.logger, "warning") as warning:
        build_layers(real)
    ((notice,), _), *others = warning.call_args_list
    assert "tested with vLLM 0.35 or 0.36, not 0.99.0" in notice
    assert not others


def test_a_release_that_reads_indices_otherwise_fails_the_self_test(real, monkeypatch):
    from dsa_indexer.integrations.vllm import self_test

    monkeypatch.setattr(self_test, "triton_convert_req_index_to_global_index", lambda _, __, indices, **sizes: indices)
    with pytest.raises(RuntimeError, match=REFUSAL + "selected the wrong keys"):
        build_layers(real)
