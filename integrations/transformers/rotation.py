"""RoPE with transformers' own results, bit for bit, in far fewer operators. Launches bound a decode on a GPU."""

from typing import Any

import torch

Embeddings = tuple[torch.Tensor, torch.Tensor]  # cosines and sines, [batch or 1, tokens, width], each half the same


class Rotations:
    """Makes a decode's matrices once for all its modules. A prefill's are too large to keep."""

    def __init__(self) -> None:
        self._last: tuple[int, Embeddings, torch.Tensor] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Rotations, ()

    def matrices(self, layer: int, embeddings: Embeddings) -> torch.Tensor:
        """Only a later layer may reuse them: between two passes, embeddings can be refilled in place."""
        last = self._last
        matrices = last[2] if last and layer > last[0] and embeddings is last[1] else _matrices(embeddings)
        self._last = (layer, embeddings, matrices) if matrices.shape[1] == 1 else None
        return matrices


def _matrices(embeddings: Embeddings) -> torch.Tensor:
    """[batch or 1, tokens, 1, 2, 2, width / 2]: what each member of a pair adds to each member of the result."""
    cos, sin = embeddings
    half = cos.shape[-1] // 2
    sin = sin[..., :half]
    return torch.cat((cos[..., :half], sin, -sin, cos[..., half:]), -1).view(*cos.shape[:2], 1, 2, 2, half)


def rotate(x: torch.Tensor, matrices: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """`x` is [batch, tokens, heads, width]. However its pairs lie, the result has all their first members first."""
    heads, half = x.shape[:3], x.shape[3] // 2
    pairs = x.view(*heads, half, 1, 2).transpose(3, 5) if interleaved else x.view(*heads, 2, 1, half)
    products = pairs * matrices
    return products.sum(3, dtype=products.dtype).flatten(3)  # autocast would widen it
