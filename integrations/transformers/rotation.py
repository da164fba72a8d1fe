"""RoPE with transformers' own results, bit for bit, in a third of its operators. Launches bound a decode on a GPU."""

import torch

Embeddings = tuple[torch.Tensor, torch.Tensor]  # cosines and sines, [batch or 1, tokens, width], each half the same


def rotation_matrices(embeddings: Embeddings) -> torch.Tensor:
    """[batch or 1, tokens, 1, 2, 2, width / 2]: what each member of a pair adds to each member of the result."""
    cos, sin = embeddings
    half = cos.shape[-1] // 2
    sin = sin[..., :half]
    return torch.cat((cos[..., :half], sin, -sin, cos[..., half:]), -1).view(*cos.shape[:2], 1, 2, 2, half)


def rotate(x: torch.Tensor, matrices: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """`x` is [batch, tokens, heads, width]. However its pairs lie, the result has all their first members first."""
    heads, half = x.shape[:3], x.shape[3] // 2
    pairs = x.view(*heads, half, 1, 2).transpose(3, 5) if interleaved else x.view(*heads, 2, 1, half)
    return torch.add(*(pairs * matrices).unbind(3)).flatten(3)
