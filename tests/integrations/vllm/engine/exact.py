"""Judges one request's rows in FP64, from the bytes of vLLM's caches.

Only two-dimensional products are used: vLLM's batch-invariant mode replaces `bmm` and `softmax` with kernels that
have no FP64.
"""

import torch

from dsa_indexer.scripts.support.verify import ELEMENT_TOLERANCE, RANDOM_ROW_TOLERANCE

FP8 = torch.float8_e4m3fn
INDEX_DIM, LATENT_DIM, SCALE_GROUP, PACKED_BYTES = 128, 512, 128, 656
# Of a head's output, in the 2-norm. Rounding to BF16 costs about a third of this, and one missing key of 256 more.
ATTENTION_TOLERANCE = 2**-5


def index_keys(pages):
    """From uint8 [pages, keys, 132]. A page holds all its keys, then all their scales."""
    values, scales = pages.flatten(1).split((pages.shape[1] * INDEX_DIM, pages.shape[1] * 4), 1)
    values, scales = values.contiguous().view(FP8).float(), scales.contiguous().view(torch.float32)
    return values.double().view(-1, INDEX_DIM) * scales.double().view(-1, 1)


def latents(pages):
    """[tokens, 576], from BF16 pages or from those of `fp8_ds_mla`."""
    if pages.shape[-1] != PACKED_BYTES:
        return pages.flatten(0, 1).double()
    groups = LATENT_DIM // SCALE_GROUP
    rows = pages.view(torch.uint8).flatten(0, 1)
    values, scales, rotary = (part.contiguous() for part in rows.tensor_split((LATENT_DIM, LATENT_DIM + 4 * groups), 1))
    scales = scales.view(torch.float32).double().repeat_interleave(SCALE_GROUP, 1)
    return torch.cat((values.view(FP8).float() * scales, rotary.view(torch.bfloat16).double()), 1)


def is_well_formed(selected, positions):
    """For each row: as many visible positions as fit, ascending, then -1."""
    listed = torch.arange(selected.shape[1], device=selected.device) <= positions[:, None]
    in_range = torch.where(listed, (selected >= 0) & (selected <= positions[:, None]), selected == -1)
    return in_range.all(1) & ((selected.diff(dim=1) > 0) | ~listed[:, 1:]).all(1)


def is_top(selected, positions, q, weights, keys):
    """For each row: no key left out beats a selected one by more than the contract allows."""
    q, weights = q.view(FP8).float().double(), weights.double()[..., None]
    visible = torch.arange(len(keys), device=keys.device) <= positions[:, None]
    scores = ((q.flatten(0, 1) @ keys.T).view(*q.shape[:2], -1).relu() * weights).sum(1).where(visible, 0)
    magnitudes = (q * weights).abs().sum(1) @ keys.abs().T
    allowed = torch.minimum(ELEMENT_TOLERANCE * magnitudes, RANDOM_ROW_TOLERANCE * scores.abs().amax(1, keepdim=True))
    chosen = _as_mask(selected, len(keys))
    worst_chosen = (scores + allowed).where(chosen, torch.inf).amin(1)
    return worst_chosen >= (scores - allowed).where(visible & ~chosen, -torch.inf).amax(1)


def attention_error(out, selected, q, q_rotary, rows, key_up, value_up, scale):
    """Each row's worst head, relative to the exact output. `key_up` and `value_up` have a matrix for each head."""
    q = torch.cat((_by_head(q, key_up), q_rotary.double()), 2)
    logits = scale * (q.flatten(0, 1) @ rows.T).view(*q.shape[:2], -1)
    logits = logits.where(_as_mask(selected, len(rows))[:, None], -torch.inf)
    shares = (logits - logits.amax(2, keepdim=True)).exp()
    mixed = (shares.flatten(0, 1) @ rows[:, :LATENT_DIM]).view(*q.shape[:2], -1) / shares.sum(2, keepdim=True)
    exact = _by_head(mixed, value_up)
    errors = ((out.view_as(exact) - exact).square().sum(2) / exact.square().sum(2)).sqrt()
    return errors.nan_to_num(nan=torch.inf).amax(1)


def _by_head(vectors, matrices):
    pairs = zip(vectors.double().transpose(0, 1).contiguous(), matrices.double().contiguous(), strict=True)
    return torch.stack([vector @ matrix for vector, matrix in pairs], 1)


def _as_mask(selected, keys):
    columns = selected.long().where((selected >= 0) & (selected < keys), keys)
    mask = torch.zeros((len(selected), keys + 1), dtype=torch.bool, device=selected.device)
    return mask.scatter_(1, columns, True)[:, :keys]
