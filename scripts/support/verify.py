"""Holds results against the reference, in FP64."""

from typing import NamedTuple

import torch

from dsa_indexer import Cache, Indexer, IndexerConfig, reference
from dsa_indexer.checks import FP8
from dsa_indexer.key_format import KeyFormat

HOST = torch.device("cpu")
ELEMENT_TOLERANCE = 2**-7
RANDOM_ROW_TOLERANCE = 2**-8


class Mismatch(Exception):
    """A result breaks the contract."""


class Keys(NamedTuple):
    """One request's quantised keys, in order of position."""

    values: torch.Tensor
    scales: torch.Tensor

    def first(self, count: int) -> "Keys":
        return Keys(self.values[:count], self.scales[:count])


def require(condition: object, message: str) -> None:
    if not condition:
        raise Mismatch(message)


def fp64_device(indexer: Indexer) -> torch.device:
    return indexer.device if indexer.device.type == "cuda" else HOST  # Gaudi has no FP64


def visible_keys(config: IndexerConfig, seen_tokens: int) -> int:
    return max(seen_tokens - (config.selects == "regions"), 0) // config.compress_ratio


def quantized_keys(indexer: Indexer, k: torch.Tensor) -> Keys:
    """What the cache should hold for the rows of `k`."""
    if indexer.config.key_format.is_unscaled_fp8:
        return Keys(k.cpu().float().clamp(-indexer.fp8_max, indexer.fp8_max).to(FP8), torch.ones(k.shape[:-1]))
    return Keys(*reference.quantize(indexer.config, k.cpu(), indexer.fp8_max))


def stored_keys(
    cache: Cache, blocks: torch.Tensor, count: int, device: torch.device = HOST, key_format: KeyFormat | None = None
) -> Keys:
    """What the cache does hold for a request with these blocks. Exponent-byte scales need their `key_format`."""
    blocks = blocks[: -(-count // cache.keys.shape[1])].to(cache.keys.device)
    values = cache.keys.index_select(0, blocks).to(device).flatten(0, 1)
    scales = (
        torch.ones(len(values)) if cache.scales is None else cache.scales.index_select(0, blocks).to(device).flatten()
    )
    return Keys(values, key_format.unpack_scales(scales) if key_format else scales).first(count)


def true_scores(
    indexer: Indexer, q: torch.Tensor, weights: torch.Tensor, keys: Keys
) -> tuple[torch.Tensor, torch.Tensor]:
    """One row's FP64 scores, and the error that the contract allows each on any input."""
    values, q_scales = reference.quantize(indexer.config, q.cpu(), indexer.fp8_max)
    values, weights, key_values, key_scales = (
        tensor.to(fp64_device(indexer)).double() for tensor in (values, weights.cpu().double() * q_scales, *keys)
    )
    magnitudes = key_values.abs() @ (weights.abs() @ values.abs()) * key_scales.abs()
    return reference.score(values, weights, key_values, key_scales).cpu(), ELEMENT_TOLERANCE * magnitudes.cpu()


def check_random_row(
    indexer: Indexer, q: torch.Tensor, weights: torch.Tensor, keys: Keys, selected: torch.Tensor
) -> None:
    """Raises `Mismatch` unless `selected` is the top k of scores within tolerance. For finite, random inputs."""
    if selected.ndim == 2:  # one for each head group
        for group in zip(q.chunk(len(selected)), weights.chunk(len(selected)), selected, strict=True):
            check_random_row(indexer, group[0], group[1], keys, group[2])
        return
    selected, visible = selected.cpu().long(), len(keys.values)
    count = min(visible, indexer.config.topk)
    chosen = selected[:count]
    require((selected[count:] == -1).all(), f"a row that sees {visible} keys lists more than {count}")
    require(((chosen >= 0) & (chosen < visible)).all(), f"a row that sees {visible} keys lists a position beyond them")
    require((chosen.diff() > 0).all(), "positions do not ascend")
    if visible == count:
        return
    scores, allowed = true_scores(indexer, q, weights, keys)
    allowed = allowed.clamp(max=RANDOM_ROW_TOLERANCE * scores.abs().max())
    forced = reference.is_forced(torch.arange(visible), indexer.config.first_keys, indexer.config.recent_keys)
    require(forced[chosen].sum() == forced.sum(), f"a first or recent key is left out of a row that sees {visible}")
    worst_chosen = (scores + allowed).masked_fill(forced, torch.inf)[chosen].min()
    best_left_out = (scores - allowed).index_fill(0, chosen, -torch.inf).max(0)
    require(
        worst_chosen >= best_left_out.values,
        f"key {int(best_left_out.indices)} of {visible} scores at least {float(best_left_out.values):.6g} and is left "
        f"out, while a selected key scores at most {float(worst_chosen):.6g}",
    )
