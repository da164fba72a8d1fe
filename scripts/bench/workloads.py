"""A shape's inputs: keys in shuffled pages, and FP8 queries, the same for every contender."""

import functools

import numpy as np
import torch

from dsa_indexer import Cache, Indexer
from dsa_indexer.checks import FP8
from dsa_indexer.intmath import ceil_div
from dsa_indexer.scripts.bench import correlated
from dsa_indexer.scripts.bench.shapes import CORRELATED, HEAD_DIM, PAGE_KEYS, Shape
from dsa_indexer.scripts.support import verify
from dsa_indexer.scripts.support.scene import Scene

CHECKED_ROWS = 4
RECENT_TOKENS, RUN_TOKENS = 2048, 64
STORED_AT_ONCE = 1 << 14  # pages
PREFILL_LAYERS, LEAST_DECODE_LAYERS = 2, 4
DECODE_BYTES = 512 << 20  # of all layers' caches: several times any GPU's L2


class Workload:
    def __init__(self, indexer: Indexer, shape: Shape) -> None:
        self.indexer, self.shape = indexer, shape
        self.scene = scene = Scene(indexer, shape.seq_lens, shared=shape.shared)
        device, heads = indexer.device, indexer.config.num_heads
        if indexer.backend != "hpu":  # vLLM's layout, which the peers read too
            sizes = scene.cache.num_blocks, PAGE_KEYS, HEAD_DIM + 4
            scene.cache = indexer.wrap_cache(torch.zeros(sizes, dtype=torch.uint8, device=device))
        self._rows = [(request, seen // shape.ratio) for request, seen in scene.rows(shape.query_lens)]
        self.rows = len(self._rows)
        self.key_counts = [length // shape.ratio for length in shape.seq_lens]
        self.visible = scene.on_device([seen for _, seen in self._rows])
        table = scene.table[:, : ceil_div(max(self.key_counts), PAGE_KEYS)]
        self.table = table.clamp(0, scene.cache.num_blocks - 1).contiguous().to(device)

        torch.manual_seed(0)
        self._fill()
        if shape.pattern == CORRELATED:
            requests = scene.on_device([request for request, _ in self._rows])
            q, self.weights = correlated.queries(requests, heads, HEAD_DIM)
        else:
            q = torch.randn(self.rows, heads, HEAD_DIM, device=device)
            self.weights = torch.randn(self.rows, heads, device=device)
            if shape.pattern != "random":
                self.weights.abs_()  # so that a longer key scores higher in every row
        self.q = q.to(FP8)

    @functools.cached_property
    def caches(self) -> list[Cache]:
        """One for each layer that is timed. They hold the same keys, so that every layer has the same result."""
        first, layers = self.scene.cache, 1
        if self.indexer.device.type == "cuda":
            filling = DECODE_BYTES // (first.num_blocks * self.indexer.config.page_bytes)
            layers = max(filling, LEAST_DECODE_LAYERS) if self.shape.decodes else PREFILL_LAYERS
        copies = ([tensor.clone() for tensor in first.tensors] for _ in range(layers - 1))
        return [first, *(self.indexer.wrap_cache(keys, scales[0] if scales else None) for keys, *scales in copies)]

    def new_out(self) -> torch.Tensor:
        return torch.full((self.rows, self.shape.topk), -2, dtype=torch.int32, device=self.indexer.device)

    def gathered(self, requests: slice) -> list[verify.Keys]:
        """Each layer's copy of those requests' keys, back to back."""
        parts = [self.scene.stored_keys(each, self.indexer.device) for each in range(requests.start, requests.stop)]
        values, scales = [part.values.view(torch.uint8) for part in parts], [part.scales for part in parts]
        return [verify.Keys(torch.cat(values).view(FP8), torch.cat(scales)) for _ in self.caches]

    def least_work(self) -> tuple[int, int]:
        """The operations and the bytes of cache that scoring cannot do without."""
        config = self.indexer.config
        operations = 2 * config.num_heads * HEAD_DIM * sum(seen for _, seen in self._rows if seen > config.topk)
        blocks = self._pages([count * (count > config.topk) for count in self.key_counts])[0]
        return operations, config.page_bytes * len(blocks)

    def check(self, out: torch.Tensor, ordered: bool) -> None:
        """Holds some rows of a result against FP64."""
        for row in sorted({index * (self.rows - 1) // (CHECKED_ROWS - 1) for index in range(CHECKED_ROWS)}):
            request, seen = self._rows[row]
            selected = out[row].cpu()
            if not ordered:
                listed = selected[(selected >= 0) & (selected < seen)].sort().values
                selected = torch.nn.functional.pad(listed, (0, len(selected) - len(listed)), value=-1)
            keys = self.scene.stored_keys(request, verify.fp64_device(self.indexer)).first(seen)
            verify.check_random_row(self.indexer, self.q[row], self.weights[row], keys, selected)

    def _pages(self, key_counts: list[int]) -> torch.Tensor:
        """int32 [3, pages]: each distinct block that holds those keys, a request that has it, and its column there."""
        table = self.scene.table.numpy()
        requests, columns = (np.arange(table.shape[1]) * PAGE_KEYS < np.array(key_counts)[:, None]).nonzero()
        blocks, first = np.unique(table[requests, columns], return_index=True)
        return torch.from_numpy(np.stack((blocks, requests[first], columns[first]))).int()

    def _fill(self) -> None:
        """Whole pages, so that keys lie past a request's end, as they do in a server."""
        device = self.indexer.device
        offsets, lengths = torch.arange(PAGE_KEYS, device=device), self.scene.on_device(self.key_counts)
        topics = torch.randn(correlated.TOPICS, HEAD_DIM, device=device)
        for blocks, requests, columns in self._pages(self.key_counts).to(device).split(STORED_AT_ONCE, 1):
            slots, positions = ((pages[:, None] * PAGE_KEYS + offsets).flatten() for pages in (blocks, columns))
            requests = requests.repeat_interleave(PAGE_KEYS)
            k = self._keys(topics, requests, positions, lengths.index_select(0, requests))
            self.indexer.store(self.indexer.plan_from_slots(slots), k, self.scene.cache)

    def _keys(
        self, topics: torch.Tensor, requests: torch.Tensor, positions: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        noise = torch.randn(len(positions), HEAD_DIM, device=positions.device)
        if self.shape.pattern == CORRELATED:
            return correlated.keys(noise, topics, requests, positions)
        match self.shape.pattern:
            case "clustered":
                return topics[0] * (1 + noise[:, :1] / 1000)
            case "tied":
                return topics.index_select(0, torch.randint_like(positions, 4))
            case "rising":
                return topics[0] * (1 + positions / lengths)[:, None]
            case "recent":
                return noise * (1 + 3 * torch.exp((positions - lengths) / RECENT_TOKENS))[:, None]
            case "in runs":  # neighbours score alike, which misleads a sample
                return noise[::RUN_TOKENS].repeat_interleave(RUN_TOKENS, 0) + noise / 10
        return noise
