"""The shapes that are timed, and their inputs."""

from typing import NamedTuple

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.checks import FP8
from dsa_indexer.scripts import verify
from dsa_indexer.scripts.scene import Scene

HEAD_DIM, PAGE, TOPK, BUDGET_MB = 128, 64, 2048, 512
CHECKED_ROWS = 3
K = 1024


class Shape(NamedTuple):
    """The last `tokens` of each of `requests`, all `context` long."""

    phase: str
    requests: int
    tokens: int
    context: int

    def __str__(self) -> str:
        sizes = self[1:] if self.phase == "decode" else self[2:]
        return f"{self.phase} {' x '.join(map(str, sizes))}"


def _shapes(prefills: list[tuple[int, int]], decodes: list[tuple[int, int, int]]) -> list[Shape]:
    return [Shape("prefill", 1, *sizes) for sizes in prefills] + [Shape("decode", *sizes) for sizes in decodes]


ACCELERATOR_SHAPES = _shapes(
    [(4 * K, 4 * K), (8 * K, 8 * K), (4 * K, 32 * K), (4 * K, 128 * K), (2 * K, K * K), (256, 128 * K)],
    [(1, 1, 128 * K), (8, 1, 32 * K), (64, 1, 8 * K), (64, 1, 32 * K), (64, 2, 32 * K), (32, 1, 128 * K)],
)
CPU_SHAPES = _shapes([(64, 4 * K), (16, 32 * K)], [(1, 1, 32 * K), (4, 2, 8 * K)])


def config_for(shape: Shape, heads: int) -> IndexerConfig:
    return IndexerConfig(
        num_heads=heads,
        head_dim=HEAD_DIM,
        topk=TOPK,
        block_size=PAGE,
        max_model_len=K * K,
        max_num_batched_tokens=8 * K,
        max_num_seqs=64,
        num_speculative_tokens=shape.tokens - 1 if shape.phase == "decode" else 0,
        scale_format="fp32",
        max_scratch_mb=BUDGET_MB,
    )


class Workload:
    """Random keys in shuffled pages, and FP8 queries: the same for every contender."""

    def __init__(self, indexer: Indexer, shape: Shape) -> None:
        self.indexer, self.shape = indexer, shape
        self.scene = scene = Scene(indexer, [shape.context] * shape.requests)
        self.query_lens = [shape.tokens] * shape.requests
        torch.manual_seed(0)
        step = indexer.config.max_num_batched_tokens
        for request in range(shape.requests):
            for first in range(0, shape.context, step):
                count = min(step, shape.context - first)
                plan = indexer.plan([count], [first + count], scene.table[request : request + 1])
                indexer.store(plan, torch.randn(count, HEAD_DIM, device=indexer.device), scene.cache)
        self.rows = shape.requests * shape.tokens
        self.q = torch.randn(self.rows, indexer.config.num_heads, HEAD_DIM, device=indexer.device).to(FP8)
        self.weights = torch.randn(self.q.shape[:2], device=indexer.device)
        self.visible = scene.on_device([seen for _, seen in scene.rows(self.query_lens)])
        self.table = scene.table[:, : shape.context // PAGE].contiguous().to(indexer.device)

    def new_out(self) -> torch.Tensor:
        return torch.full((self.rows, TOPK), -2, dtype=torch.int32, device=self.indexer.device)

    def gathered(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys [requests, context, dim] and scales [requests, context], in order of position."""
        keys, scales = (pages.index_select(0, self.table.flatten()) for pages in self.scene.cache.tensors)
        return keys.view(self.shape.requests, -1, HEAD_DIM), scales.view(self.shape.requests, -1)

    def check(self, out: torch.Tensor, ordered: bool) -> None:
        """Holds some rows of a result against FP64."""
        rows = self.scene.rows(self.query_lens)
        for row in sorted({self.rows - 1 - index * self.rows // (2 * CHECKED_ROWS) for index in range(CHECKED_ROWS)}):
            request, seen = rows[row]
            keys = verify.stored_keys(
                self.scene.cache, self.scene.table[request], seen, verify.fp64_device(self.indexer)
            )
            selected = out[row] if ordered else out[row].cpu().sort().values
            verify.check_random_row(self.indexer, self.q[row], self.weights[row], keys, selected)
