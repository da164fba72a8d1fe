"""`hpex.kernels.FusedSDPA`, with the arguments that vllm-gaudi passes it. What no source settles is refused."""

import torch

MAX_MASK_PLANE_BYTES = 1 << 31  # byte offsets wrap there, as thediymaker/gaudi-cookbook found


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
        window_size=(-1, -1),
        sinks=None,
        /,  # it is an autograd function
    ):
        if valid_seq_len is not None and not (is_causal and attn_mask is None):
            raise AssertionError("valid_seq_len needs is_causal, and no mask")
        if dropout_p or return_dropout_mask or return_attn_probs or window_size != (-1, -1) or sinks is not None:
            raise NotImplementedError("the stand-in has no dropout, probabilities, window or sinks")
        if not recompute_mode:
            raise NotImplementedError("without recompute_mode, a card keeps every head's probabilities")
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        mode, side = softmax_mode.lower(), seq_padding_type.lower()
        return torch.ops.hpu.sdpa_recomp_fwd(
            q, k, v, attn_mask, 0.0, scale, is_causal, False, mode, valid_seq_len, side
        )[0]


def kernel(q, k, v, mask, p, scale, is_causal, requires_backward, softmax_mode, valid_seq_len, side):
    out, *statistics = fake_kernel(q, k, v, mask, p, scale, is_causal, False, softmax_mode, valid_seq_len, side)
    rows, keys = q.shape[2], k.shape[2]
    if is_causal:
        mask = q.new_full((1, 1, rows, keys), -torch.inf).triu_(1)
    for head in range(q.shape[1]):
        shared = head * k.shape[1] // q.shape[1]
        logits = (q[:, head].float() @ k[:, shared].float().mT).mul_(scale)
        if mask is not None:  # added, so a hidden NaN spreads, and a row with nothing to see is NaN
            logits += mask[:, head % mask.shape[1]]
        out[:, head] = logits.softmax(2).to(q.dtype) @ v[:, shared]
    if valid_seq_len is not None:
        out.masked_fill_((torch.arange(rows) >= valid_seq_len[:, None])[:, None, :, None], 0)
    return out, *statistics


def fake_kernel(q, k, v, mask, p, scale, is_causal, requires_backward, softmax_mode, valid_seq_len, side):
    given = [tensor for tensor in (q, k, v, mask) if tensor is not None]
    if q.dtype not in (torch.bfloat16, torch.float32) or any(x.dtype != q.dtype or x.ndim != 4 for x in given):
        raise TypeError(f"FusedSDPA takes 4-D tensors, all BF16 or all FP32, got {[(x.shape, x.dtype) for x in given]}")
    if softmax_mode not in ("none", "fast", "fp32"):
        raise ValueError(f"FusedSDPA has no softmax mode {softmax_mode!r}")
    if is_causal and (mask is not None or q.shape[2] != k.shape[2]):
        raise NotImplementedError("is_causal takes no mask, and as many keys as queries")
    if valid_seq_len is not None and side != "right":
        raise NotImplementedError("the stand-in pads on the right only")
    if mask is not None and mask.shape[2] * mask.shape[3] * mask.element_size() >= MAX_MASK_PLANE_BYTES:
        raise ValueError(f"a mask of {tuple(mask.shape)} reaches 2 GiB a plane, where FusedSDPA's offsets wrap")
    return q.new_empty((*q.shape[:3], v.shape[3])), *(q.new_empty(1) for _ in range(3))
