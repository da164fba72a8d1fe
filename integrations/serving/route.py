"""What the routes have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch

from dsa_indexer import Indexer
from dsa_indexer.hpu.attention.programs import row_bytes
from dsa_indexer.hpu.runner import Runner
from dsa_indexer.integrations.serving.operands import AttentionOperands, IndexOperands
from dsa_indexer.intmath import ceil_div
from dsa_indexer.latent_format import LayerShape

DENSE, MASKED, GATHERED = ROUTES = "dense", "masked", "gathered"


class Resources(NamedTuple):
    indexer: Indexer
    shape: LayerShape
    cache_dtype: torch.dtype
    runner: Runner

    @property
    def budget(self) -> int:
        return self.indexer.runtime.budget.usable_bytes

    def waiting_bytes(self, heads: int) -> int:
        """What a row takes outside its tile: its slots, and copies of its absorbed query and of its result."""
        return 4 * heads * self.shape.absorbed.width * self.shape.dtype.itemsize + 16 * self.indexer.config.topk

    def tile_bytes(self, heads: int) -> int:
        shape = self.shape.absorbed._replace(num_heads=heads)
        return row_bytes(shape, self.indexer.config.topk, self.shape.dtype, self.cache_dtype)

    def tile_rows(self, heads: int, rows: int) -> int:
        """How many of `rows` gather at once: within the budget, and within the chip where that pays."""
        runtime, gathered = self.indexer.runtime, self.indexer.config.topk * self.shape.absorbed.width
        most = (self.budget - rows * self.waiting_bytes(heads)) // self.tile_bytes(heads)
        if on_chip := runtime.platform.on_chip_bytes(runtime.traits.makes_graphs):
            most = min(most, on_chip // (gathered * self.shape.dtype.itemsize))
        return ceil_div(rows, ceil_div(rows, max(most, 1)))


class Route(ABC):
    """One step's way through every layer. It keeps the last selection, for layers that share indices."""

    name: str

    @abstractmethod
    def attend(self, attention: AttentionOperands, index: IndexOperands | None) -> torch.Tensor:
        """Caches the step's tokens, and gives [tokens, heads * value]. Rows of padding are zeros."""

    def selecting_rank(self, token: int) -> int | None:
        """The rank that selects this token's keys, or None if each does."""
        return None
