"""DeepSeek Sparse Attention: the indexer, and the attention that reads it. docs/api.md says which names are public."""

from dsa_indexer.attention import SparseAttention
from dsa_indexer.cache import Cache
from dsa_indexer.config import IndexerConfig
from dsa_indexer.families.layers import SparseLayer, sparse_layers
from dsa_indexer.indexer import Indexer
from dsa_indexer.planning.plan import Plan
from dsa_indexer.planning.vllm_chunks import kv_spans_from_batches, split_indexer_prefill_chunks, split_prefill_chunks

__version__ = "0.2.0"

__all__ = [
    "Cache",
    "Indexer",
    "IndexerConfig",
    "Plan",
    "SparseAttention",
    "SparseLayer",
    "kv_spans_from_batches",
    "sparse_layers",
    "split_indexer_prefill_chunks",
    "split_prefill_chunks",
]
