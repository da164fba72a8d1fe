"""A shape's inputs: keys in shuffled pages, and FP8 queries, the same for every contender."""

import torch

from dsa_indexer import Indexer
from dsa_indexer.checks import FP8
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.bench.shapes import HEAD_DIM, PAGE_KEYS, Shape
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.scene import Scene

CHECKED_ROWS = 4
RECENT_TOKENS, RUN_TOKENS = 2048, 64


class Workload:
    def __init__(self, indexer: Indexer, shape: Shape) -> None:
        self.indexer, self.shape = indexer, shape
        self.scene = scene = Scene(indexer, shape.seq_lens)
        torch.manual_seed(0)
        step = indexer.config.max_num_batched_tokens
        for request, length in enumerate(shape.seq_lens):
            for first, k in zip(range(0, length, step), self._keys(length).split(step), strict=True):
                plan = indexer.plan([len(k)], [first + len(k)], scene.table[request : request + 1])
                indexer.store(plan, k, scene.cache)
        self._rows = [(request, seen // shape.ratio) for request, seen in scene.rows(shape.query_lens)]
        self.rows = len(self._rows)
        self.key_counts = [length // shape.ratio for length in shape.seq_lens]
        self.q = torch.randn(self.rows, indexer.config.num_heads, HEAD_DIM, device=indexer.device).to(FP8)
        self.weights = torch.randn(self.q.shape[:2], device=indexer.device)
        if shape.pattern != "random":
            self.weights.abs_()  # so that a longer key scores higher in every row
        self.visible = scene.on_device([seen for _, seen in self._rows])
        table = scene.table[:, : ceil_div(max(self.key_counts), PAGE_KEYS)]
        self.table = table.clamp(0, scene.cache.num_blocks - 1).contiguous().to(indexer.device)

    def _keys(self, length: int) -> torch.Tensor:
        noise = torch.randn(length, HEAD_DIM, device=self.indexer.device)
        position = torch.arange(length, device=noise.device)
        match self.shape.pattern:
            case "clustered":
                return noise[0] * (1 + noise[:, :1] / 1000)
            case "tied":
                return noise.index_select(0, torch.randint_like(position, min(4, length)))
            case "rising":
                return noise[0] * (1 + position[:, None] / length)
            case "recent":
                return noise * (1 + 3 * torch.exp((position[:, None] - length) / RECENT_TOKENS))
            case "in runs":  # neighbours score alike, which misleads a sample
                return noise.index_select(0, position // RUN_TOKENS) + noise / 10
        return noise

    def new_out(self) -> torch.Tensor:
        return torch.full((self.rows, self.shape.topk), -2, dtype=torch.int32, device=self.indexer.device)

    def gathered(self, requests: slice) -> verify.Keys:
        """Those requests' keys, back to back."""
        parts = [self._stored(request, self.indexer.device) for request in range(requests.start, requests.stop)]
        values = torch.cat([part.values.view(torch.uint8) for part in parts]).view(FP8)
        return verify.Keys(values, torch.cat([part.scales for part in parts]))

    def least_work(self) -> tuple[int, int]:
        """The operations and the bytes of cache that scoring cannot do without."""
        scored = [(request, seen) for request, seen in self._rows if seen > self.shape.topk]
        operations = 2 * self.indexer.config.num_heads * HEAD_DIM * sum(seen for _, seen in scored)
        return operations, (HEAD_DIM + 4) * sum(dict(scored).values())

    def check(self, out: torch.Tensor, ordered: bool) -> None:
        """Holds some rows of a result against FP64."""
        for row in sorted({index * (self.rows - 1) // (CHECKED_ROWS - 1) for index in range(CHECKED_ROWS)}):
            request, seen = self._rows[row]
            selected = out[row].cpu()
            if not ordered:
                listed = selected[(selected >= 0) & (selected < seen)].sort().values
                selected = torch.nn.functional.pad(listed, (0, len(selected) - len(listed)), value=-1)
            keys = self._stored(request, verify.fp64_device(self.indexer)).first(seen)
            verify.check_random_row(self.indexer, self.q[row], self.weights[row], keys, selected)

    def _stored(self, request: int, device: torch.device) -> verify.Keys:
        return verify.stored_keys(self.scene.cache, self.scene.table[request], self.key_counts[request], device)
