"""The collectives of a tensor-parallel layer, in forms that an HPU graph replays rightly and keeps nothing of."""

import torch

from dsa_indexer.intmath import pow2_ceil
from dsa_indexer.planning.rows import joined
from dsa_indexer.platforms import Platform
from dsa_indexer.sharding.ranks import LayerRanks

BUFFER_SIZES = [1 << power for power in range(12, 23)]  # in FP32 words; 32 MiB in all


class Collectives:
    def __init__(self, ranks: LayerRanks, platform: Platform) -> None:
        self.ranks, self._platform = ranks, platform
        # A graph keeps what an all-reduce updates in place, so all captures share these.
        sizes = BUFFER_SIZES if platform.lazy else []
        self._buffers = {size: torch.zeros(size, dtype=torch.float32, device=platform.device) for size in sizes}
        platform.flush()

    @property
    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def exchange(self, tensor: torch.Tensor) -> torch.Tensor:
        """Not for a capture, where a collective into a new tensor has been seen to replay stale values."""
        self._platform.before_collective()
        return self.ranks.exchange(tensor)

    def sum(self, words: torch.Tensor) -> torch.Tensor:
        """Of all ranks' FP32 `words`, which it may overwrite."""
        if not self._platform.is_capturing():
            return self._add_up(words)
        parts = []
        for part in words.view(-1).split(BUFFER_SIZES[-1]):
            buffer = self._buffers[max(pow2_ceil(part.shape[0]), BUFFER_SIZES[0])]
            buffer.copy_(torch.nn.functional.pad(part, (0, buffer.shape[0] - part.shape[0])))
            parts.append(self._add_up(buffer)[: part.shape[0]].clone())
        return joined(parts).view(words.shape)

    def _add_up(self, tensor: torch.Tensor) -> torch.Tensor:
        self._platform.before_collective()
        self.ranks.add_up(tensor)
        return tensor
