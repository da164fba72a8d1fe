"""The arithmetic of DeepSeek V4.1's candidate blocks, in static shapes. docs/models.md gives their rules."""

from typing import NamedTuple

import torch

from dsa_indexer.config import IndexerConfig
from dsa_indexer.intmath import ceil_div
from dsa_indexer.planning.rows import floor_div, iota, list_keys


class CandidateBlocks(NamedTuple):
    """A row's list has up to `most` blocks of `size` keys."""

    size: int
    most: int

    @property
    def keys(self) -> int:
        return self.size * self.most

    def seen(self, visible: torch.Tensor) -> torch.Tensor:
        """How many blocks each row sees, a partial one included."""
        return floor_div(visible + (self.size - 1), self.size)

    def list_all(self, visible: torch.Tensor, candidates_out: torch.Tensor) -> None:
        """The lists of rows that see at most `most` blocks."""
        list_keys(self.seen(visible), candidates_out)


def candidate_blocks(config: IndexerConfig) -> CandidateBlocks:
    assert config.candidate_block_size is not None
    assert config.candidate_topk_blocks is not None
    return CandidateBlocks(config.candidate_block_size, config.candidate_topk_blocks)


def hide_unlisted(config: IndexerConfig, visible: torch.Tensor, candidates: torch.Tensor, scores: torch.Tensor) -> None:
    """Gives -inf to the `scores`, [rows, keys], of keys that a later layer does not rank."""
    (rows, keys), size = scores.shape, candidate_blocks(config).size
    blocks = ceil_div(keys, size)
    places = torch.where((candidates >= 0) & (candidates < blocks), candidates, blocks)  # the last column is spare
    listed = candidates.new_zeros((rows, blocks + 1)).scatter_(1, places.long(), torch.ones_like(places))
    unlisted = listed.index_select(1, floor_div(iota(keys, scores), size)) == 0
    scores.masked_fill_(unlisted & (visible[:rows, None] > config.topk), -torch.inf)
