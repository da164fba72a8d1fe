"""What the vllm-gaudi adapter traces for DeepSeek V3.2 on one of 8 cards.

In tests/, `python -m gaudi.warmup_size` measures one bucket, and with `all` every bucket of the default strategy.
"""

import sys
import time
from collections import Counter
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.hpu import gaudi
from dsa_indexer.hpu.attention import SparseAttention
from dsa_indexer.integrations.vllm.gaudi.ranks import UntracedRanks
from dsa_indexer.integrations.vllm.gaudi.step import SparseStep
from dsa_indexer.scripts.rank_share import LoneRank
from dsa_indexer.warmup.server_buckets import ServerLimits, strategy_buckets
from tests.support.gaudi import runner_metadata
from tests.support.gaudi.stand_in import gaudi_stand_in

CONFIG = IndexerConfig(max_scratch_mb=512)
HEADS, LATENT, ROPE = 16, 512, 64
TABLE = torch.zeros((CONFIG.max_num_seqs, CONFIG.max_model_len // CONFIG.block_size), dtype=torch.int32)


class Tracer:
    """A compiler that counts. As in the bridge's compile-only mode, nothing is computed."""

    def __init__(self):
        self.counts, self.nodes = Counter(), []
        self.backend = aot_autograd(fw_compiler=self._compile, keep_inference_input_mutations=True)

    def start(self, _):
        self.counts["seconds"] -= time.process_time()

    def end(self, _):
        self.counts["seconds"] += time.process_time()

    def _compile(self, graph, example_inputs):
        nodes = list(graph.graph.nodes)
        self.nodes.append(len(nodes))
        loops = any("run_opaque" in str(node.target) for node in nodes)
        results = [(each.meta["val"].shape, each.meta["val"].dtype) for each in nodes[-1].args[0]]

        def launch(*inputs):
            self.counts["launches"] += 1
            return graph(*inputs) if loops else [torch.zeros(shape, dtype=dtype) for shape, dtype in results]

        return make_boxed_func(launch)


def measure(buckets):
    """For each bucket: the nodes of each new graph, the seconds of tracing, and the launches of compiled graphs."""
    tracer = Tracer()
    torch._dynamo.reset()
    torch._dynamo.on_compile_start(tracer.start)
    torch._dynamo.on_compile_end(tracer.end)
    with (
        gaudi_stand_in(mode="compile"),
        mock.patch.object(gaudi, "COMPILE_BACKEND", tracer.backend),
        torch._dynamo.config.patch(recompile_limit=64),
        torch.inference_mode(),
    ):
        sizes = {"topk": CONFIG.topk, "max_num_batched_tokens": CONFIG.max_num_batched_tokens, "max_scratch_mb": 512}
        attention = SparseAttention(num_heads=HEADS, latent_dim=LATENT, rope_dim=ROPE, scale=1, device="cpu", **sizes)
        buffer = torch.zeros((CONFIG.max_num_batched_tokens, CONFIG.topk), dtype=torch.int32)
        indexer = Indexer(CONFIG, group=UntracedRanks(LoneRank(0, 8)), shard="rows")
        step = SparseStep(indexer, attention, buffer, None)

        @torch.compile(backend=tracer.backend, fullgraph=True)
        def layer(caches, metadata, q, latent, *operands):
            step.offer(*operands)
            return step.attend(q, latent, caches, metadata)

        shapes = (HEADS, LATENT + ROPE), (LATENT + ROPE,), (128,), (64, 128), (64,)
        for bucket in buckets:
            caches = step.new_caches(torch.zeros((256, LATENT + ROPE), dtype=torch.bfloat16), indexed=True)
            inputs = [torch.empty((bucket[0] * bucket[1], *shape), dtype=torch.bfloat16) for shape in shapes]
            tracer.counts, tracer.nodes = Counter(), []
            layer(caches, runner_metadata.build(CONFIG, bucket, [1], [0], TABLE), *inputs)
            yield tracer.nodes, tracer.counts["seconds"], tracer.counts["launches"]


def main(which="one"):
    if which == "one":
        names = "first layer", "each later layer", "another bucket", "decode"
        buckets = (1, 8192, 960), (1, 8192, 960), (1, 8192, 448), (32, 1, 8192)
        for name, (nodes, seconds, launches) in zip(names, measure(buckets), strict=True):
            print(f"{name}: {sum(nodes)} nodes in graphs of {nodes}, {seconds:.1f} s, {launches} launches", flush=True)
        return
    buckets = strategy_buckets(ServerLimits(131072, 8192, 32, num_blocks=8192), "exp")
    for name, some in (("decode", buckets.decode), ("prompt", buckets.prompt)):
        nodes, seconds, launches = zip(*measure(some[::-1]), strict=True)
        print(
            f"{len(some)} {name} buckets: {sum(map(len, nodes))} graphs, {sum(map(sum, nodes))} nodes, "
            f"{sum(seconds):.0f} s, {sum(launches)} launches a layer",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
