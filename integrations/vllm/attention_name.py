"""The name by which users ask vLLM for this package's attention on CUDA."""

from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

NAME = "DSA_INDEXER"
BACKEND = "dsa_indexer.integrations.vllm.cuda.attention.SparseBackend"


def registered() -> AttentionBackendEnum:
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, BACKEND)
        # A spawned process unpickles the server's config before it loads any plugin.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (registered, ())
    return AttentionBackendEnum[NAME]
