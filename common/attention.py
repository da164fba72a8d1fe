"""The public API of attention: checks arguments, then hands them to the indexer's back end."""

import math
from collections.abc import Iterable
from numbers import Real

import torch

from dsa_indexer import checks
from dsa_indexer.backend import AttentionBackend
from dsa_indexer.checks import FLOATS
from dsa_indexer.config import MAX_STEP_TOKENS
from dsa_indexer.indexer import Indexer
from dsa_indexer.latent_format import AttentionShape
from dsa_indexer.platforms import Platform, inference, without_autocast

MAX_HEADS, MAX_LATENT_DIM, MAX_ROPE_DIM = 256, 1024, 256


class SparseAttention:
    """Multi-head latent attention over each token's selected slots, in prefill and decode alike.

    All layers of one shape share one. Its work follows tokens times `topk`, whatever the context.

    Args:
        indexer: gives the device, the back end, `topk`, the limits, the budget and its scratch.
        num_heads: this rank's attention heads.
        latent_dim: the size of a latent, which serves as both key and value.
        rope_dim: the size of the rotary part that follows it.
        scale: multiplies the logits.
    """

    def __init__(self, indexer: Indexer, num_heads: int, latent_dim: int, rope_dim: int, scale: float) -> None:
        if not isinstance(indexer, Indexer):
            raise TypeError(f"indexer must be an Indexer, got {type(indexer).__name__}")
        if isinstance(scale, bool) or not isinstance(scale, Real):
            raise TypeError(f"scale must be a number, got {scale!r}")
        if not 0 < float(scale) < math.inf:
            raise ValueError(f"scale must be above 0 and finite, got {scale}")
        self.shape: AttentionShape = AttentionShape(
            checks.integer("num_heads", num_heads, 1, MAX_HEADS),
            checks.integer("latent_dim", latent_dim, 1, MAX_LATENT_DIM),
            checks.integer("rope_dim", rope_dim, 0, MAX_ROPE_DIM),
            float(scale),
        )
        self.device: torch.device = indexer.device
        self.backend: str = indexer.backend
        self._topk: int = indexer.config.topk
        self._validate: bool = indexer.validate
        self._platform: Platform = indexer.runtime.platform
        self._backend: AttentionBackend = indexer.runtime.make_attention(self.shape)

    def __call__(
        self,
        q: torch.Tensor,
        latents: torch.Tensor,
        slots: torch.Tensor,
        out: torch.Tensor | None = None,
        lse_out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attends each token to its own slots. A row with no slot gives zeros, and a log-sum-exp of -inf.

        Args:
            q: [tokens, num_heads, latent_dim + rope_dim] in BF16, FP16 or FP32, with the key projection absorbed.
            latents: [slots, latent_dim + rope_dim], in the dtype of `q` or in unscaled FP8. It may also be vLLM's
                packed uint8 rows, which have 656 bytes for V3.2.
            slots: int32 [tokens, topk]. Any place may hold -1, which is passed over.
            out: receives the result, and has its shape and dtype.
            lse_out: FP32 [tokens, num_heads]. It receives the log-sum-exp of each head's logits, in base e.

        Returns:
            [tokens, num_heads, latent_dim], in the dtype of `q`.
        """
        shape, device = self.shape, self.device
        shape.check_latents(latents, device)
        dtypes = (latents.dtype,) if latents.dtype in FLOATS else FLOATS
        checks.tensor("q", q, ("tokens", shape.num_heads, shape.width), dtypes, device)
        tokens = q.shape[0]
        checks.tensor("slots", slots, (tokens, self._topk), (torch.int32,), device)
        if out is None:
            out = self._platform.new_result((tokens, shape.num_heads, shape.latent_dim), q.dtype)
        else:
            _check_output("out", out, (tokens, shape.num_heads, shape.latent_dim), q.dtype, device)
        if lse_out is not None:
            _check_output("lse_out", lse_out, (tokens, shape.num_heads), torch.float32, device)
        if self._validate:
            checks.within("slots.flatten()", slots.cpu().numpy().ravel(), -1, latents.shape[0] - 1)
        if tokens:
            with inference(), without_autocast(device):
                self._backend.attend(q, latents, slots, out, lse_out)
        return out

    def warm_up(
        self, latents: torch.Tensor, token_totals: Iterable[int] = (), dtype: torch.dtype | None = None
    ) -> None:
        """After this, no call on a cache like `latents` compiles anything.

        Args:
            latents: any one layer's.
            token_totals: those to which the server pads its steps. On Gaudi each total compiles its own copies;
                powers of two and `max_num_batched_tokens` are always warmed.
            dtype: that of the queries. By default it is that of `latents`, or BF16 if they are quantised.
        """
        self.shape.check_latents(latents, self.device)
        dtype = dtype or (latents.dtype if latents.dtype in FLOATS else torch.bfloat16)
        checks.choice("dtype", dtype, FLOATS)
        totals = [checks.integer("token_totals", total, 1, MAX_STEP_TOKENS) for total in token_totals]
        for tokens in self._backend.warmup_tokens(dtype, latents, totals):
            q = torch.zeros((tokens, self.shape.num_heads, self.shape.width), dtype=dtype, device=self.device)
            slots = torch.full((tokens, self._topk), -1, dtype=torch.int32, device=self.device)
            for lse_out in (None, torch.empty(q.shape[:2], dtype=torch.float32, device=self.device)):
                self(q, latents, slots, lse_out=lse_out)
        self._platform.synchronize()


def _check_output(
    name: str, out: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    checks.tensor(name, out, shape, (dtype,), device)
    if not out.is_contiguous():
        checks.no_overlap(name, out)
