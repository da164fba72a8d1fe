from dsa_indexer import Indexer, IndexerConfig


def hopper(device, **fields):
    indexer = Indexer(IndexerConfig(**{"num_heads": 32, "block_size": 64, **fields}), device, "cuda")
    assert "Hopper kernels on sm_90" in indexer.reason
    return indexer
