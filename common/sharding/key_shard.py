"""Which of a request's tokens one rank caches, in vLLM's interleaving. One card is the shard of everything."""

from typing import Any, NamedTuple

from dsa_indexer.config import IndexerConfig


class KeyShard(NamedTuple):
    """Ranks take turns of `interleave` positions. The methods take NumPy arrays and tensors alike."""

    ranks: int = 1
    rank: int = 0
    interleave: int = 1

    def in_keys(self, config: IndexerConfig) -> "KeyShard":
        """The same shard over positions of keys, in place of tokens."""
        return self._replace(interleave=self.interleave // config.compress_ratio)

    def count(self, length: Any) -> Any:
        """How many of the first `length` positions are this rank's."""
        if self.ranks == 1:
            return length
        whole = length // (self.ranks * self.interleave) * self.interleave
        return whole + (length - whole * self.ranks - self.rank * self.interleave).clip(0, self.interleave)

    def most(self, length: int) -> int:
        """The largest `count` among the ranks, which is the first's."""
        turns, rest = divmod(length, self.ranks * self.interleave)
        return turns * self.interleave + min(rest, self.interleave)

    def owner(self, position: Any) -> Any:
        return position // self.interleave % self.ranks

    def to_local(self, position: Any) -> Any:
        return position // (self.ranks * self.interleave) * self.interleave + position % self.interleave

    def to_global(self, local: Any) -> Any:
        return (local // self.interleave * self.ranks + self.rank) * self.interleave + local % self.interleave

    def count_if_newest(self, length: Any) -> Any:
        """`count` where the last of those positions is this rank's, and 0 elsewhere."""
        if self.ranks == 1:
            return length
        count = self.count(length)
        return count * (count - self.count((length - 1).clip(0)))
