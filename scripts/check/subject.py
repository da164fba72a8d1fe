"""The device and back end under test, as the conformance cases see them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from dsa_indexer import Indexer, IndexerConfig
from dsa_indexer.checks import FP8
from dsa_indexer.hpu import gaudi
from dsa_indexer.scripts.support import timing
from dsa_indexer.scripts.support.scene import Scene, require_row
from dsa_indexer.sharding.ranks import LayerRanks

Size = TypeVar("Size")

# Cases share one small geometry where they can, since every new one is compiled anew.
DEFAULTS: dict[str, Any] = {
    "topk": 2048,
    "block_size": 64,
    "max_model_len": 32768,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 8,
    "max_scratch_mb": 512,
}


class NotApplicable(Exception):
    """The case cannot say anything here."""


class Subject:
    def __init__(
        self,
        make_indexer: Callable[[IndexerConfig], Indexer],
        heads: int = 8,
        dim: int = 64,
        ranks: LayerRanks | None = None,
    ) -> None:
        self.ranks = ranks
        self._make_indexer = make_indexer
        self.heads, self.dim = heads, dim
        self._indexers: dict[IndexerConfig, Indexer] = {}
        self.default = self.indexer()
        self.device, self.backend = self.default.device, self.default.backend

    def indexer(self, **fields: Any) -> Indexer:
        config = IndexerConfig(**{**DEFAULTS, "num_heads": self.heads, "head_dim": self.dim, **fields})
        indexer = self._indexers.get(config) or self._make_indexer(config)
        if indexer.backend == "hpu":  # it owns its graphs, whereas a cuda indexer owns only scratch
            self._indexers[config] = indexer
        return indexer

    def sized(self, accelerator: Size, cpu: Size, row_by_row: Size) -> Size:
        """Triton's interpreter and the reference take milliseconds a row."""
        if self.backend == "reference" or (self.backend == "cuda" and self.device.type == "cpu"):
            return row_by_row
        return cpu if self.device.type == "cpu" else accelerator

    def captured(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        """`step` as the device's servers replay it. A CPU has no graphs, and runs it again."""
        step()
        if self.device.type == "cuda" and self.backend != "reference":
            results: list[torch.Tensor] = []
            graph = timing.capture(self.device, lambda: results.append(step()))

            def replay() -> torch.Tensor:
                graph.replay()
                return results[0]

            return replay
        if gaudi.drives(self.device):
            lazy = gaudi.is_lazy()
            step = (
                gaudi.as_hpu_graph(step)
                if lazy
                else torch.compile(step, backend=gaudi.COMPILE_BACKEND, fullgraph=True, dynamic=False)
            )
            step()
        return step

    def plant(self, rows: Sequence[torch.Tensor], topk: int) -> Scene:
        """One request for each row of scores: every key is the first unit vector, and its scale the score.

        The rest of each last block, like every unused one, scores 1e30.
        """
        scene = Scene(self.indexer(topk=topk), [len(row) for row in rows])
        keys, scales, size = scene.cache.keys, scene.cache.scales, scene.config.page_keys
        assert scales is not None
        planted = torch.full(scales.shape, 1e30)
        for request, row in enumerate(rows):
            position = torch.arange(len(row))
            planted[scene.table[request, position // size].long(), position % size] = row.float()
        scales.copy_(planted)
        keys.copy_(torch.eye(1, keys.shape[2]).expand(keys.shape).to(FP8))
        return scene

    def unit_queries(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Queries under which a planted key scores its scale."""
        config = self.default.config
        q = torch.eye(1, config.head_dim).expand(rows, config.num_heads, -1).to(FP8).contiguous()
        return q.to(self.device), torch.eye(1, config.num_heads).repeat(rows, 1).to(self.device)

    def expect(self, scores: torch.Tensor, topk: int, expected: Sequence[int]) -> None:
        """A row of these scores must select `expected`, as a decode and as the end of a prefill."""
        scene = self.plant([scores], topk)
        for rows in (1, min(3, len(scores))):
            indices = scene.indexer.select(scene.plan("host", [rows]), *self.unit_queries(rows), scene.cache)
            require_row(indices[-1].cpu(), expected, f"the last of {rows} rows over {len(scores)} planted scores")
