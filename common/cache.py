"""One layer's paged keys."""

from dataclasses import dataclass

import torch

from dsa_indexer import checks
from dsa_indexer.checks import FP8
from dsa_indexer.config import IndexerConfig


@dataclass(frozen=True, eq=False)
class Cache:
    """Made by `Indexer.new_cache` or `Indexer.wrap_cache`."""

    tensors: tuple[torch.Tensor, ...]
    """The memory itself, each tensor indexed by block."""
    num_blocks: int
    """Block tables may name blocks 0 to `num_blocks - 1`."""
    pad_block: int | None
    """The block that padding may overwrite."""
    keys: torch.Tensor
    """A view, [blocks, keys a block, head_dim]."""
    scales: torch.Tensor | None
    """A view, FP32 [blocks, keys a block]. BF16 and unscaled keys have none."""
    by_slot: tuple[torch.Tensor, ...] | None = None
    """The tensors as they were given, if each has a row for each slot. Gaudi's graphs must not write through views."""


def allocate(config: IndexerConfig, device: torch.device, num_blocks: int, with_pad_block: bool) -> Cache:
    num_blocks = checks.integer("num_blocks", num_blocks, 1, most_blocks(config) - 1)
    slots, key_format = (num_blocks + with_pad_block) * config.page_keys, config.key_format
    keys = torch.zeros((slots, config.head_dim), dtype=key_format.dtype, device=device)
    scales = torch.zeros(slots, dtype=torch.float32, device=device) if key_format.has_scales else None
    return wrap(config, device, keys, scales, num_blocks if with_pad_block else None)


def wrap(
    config: IndexerConfig, device: torch.device, keys: torch.Tensor, scales: torch.Tensor | None, pad_block: int | None
) -> Cache:
    quantised, has_scales = config.key_format.is_fp8, config.key_format.has_scales
    checks.tensor("keys", keys, None, (FP8, torch.uint8) if quantised else (torch.bfloat16,), device)
    if not has_scales and scales is not None:
        raise ValueError(f"scales must be None for {'unscaled keys' if quantised else 'a BF16 cache'}, got a tensor")
    mxfp4_row = config.head_dim // 2 + config.head_dim // 32
    if keys.dtype == torch.uint8 and config.head_dim % 32 == 0 and keys.shape[-1:] == (mxfp4_row,):
        raise ValueError(f"keys has the {mxfp4_row}-byte rows of an MXFP4 cache, which is not supported; use FP8")
    tensors: tuple[torch.Tensor, ...]
    if has_scales and scales is None:
        if keys.dtype == FP8:
            raise ValueError("scales must be given with FP8 keys, got None; only vLLM's uint8 layout holds its own")
        tensors = (_paged("keys", keys, config.page_keys, config.head_dim + 4),)
        _check_packed_alignment(config, tensors[0])
    else:
        tensors = (_paged("keys", keys, config.page_keys, config.head_dim),)
    blocks = checks.integer("the number of blocks in keys", tensors[0].shape[0], 1, most_blocks(config))
    if scales is not None:
        checks.tensor("scales", scales, None, (torch.float32,), device)
        paged, flat = (blocks, config.page_keys), (blocks * config.page_keys,)
        if scales.shape not in (paged, flat, (*paged, 1), (*flat, 1)):
            raise ValueError(f"scales must have shape {list(paged)} or {list(flat)}, got {list(scales.shape)}")
        tensors += (_paged("scales", scales.view(*paged, 1), config.page_keys, 1).squeeze(-1),)
    if pad_block is not None:
        pad_block = checks.integer("pad_block", pad_block, 0, blocks - 1)
    flat_keys = keys.ndim == 2 and keys.dtype != torch.uint8 and (scales is None or len(scales) == len(keys))
    by_slot = ((keys,) if scales is None else (keys, scales)) if flat_keys else None
    return Cache(tensors, blocks - (pad_block == blocks - 1), pad_block, *split_views(config, tensors), by_slot)


def split_views(config: IndexerConfig, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The keys and scales within a cache's tensors. In vLLM's layout a page holds all its keys, then all its scales."""
    if not config.key_format.is_fp8:
        return tensors[0], None
    if len(tensors) == 2 or not config.key_format.has_scales:
        keys = tensors[0] if tensors[0].dtype == FP8 else tensors[0].view(FP8)
        return keys, tensors[1] if len(tensors) == 2 else None
    pages = tensors[0].view(tensors[0].shape[0], -1)
    key_bytes = config.page_keys * config.head_dim
    keys = pages[:, :key_bytes].view(FP8).view(-1, config.page_keys, config.head_dim)
    return keys, pages[:, key_bytes:].view(torch.float32)


def write_slots(pages: torch.Tensor, slots: torch.Tensor, values: torch.Tensor) -> None:
    """Writes into [slots, ...] or [blocks, keys a block, ...] in place. Flattening strided pages would copy them."""
    if pages.ndim == values.ndim:
        pages.index_copy_(0, slots.long(), values)
    elif pages.is_contiguous():
        pages.flatten(0, 1).index_copy_(0, slots.long(), values)
    else:
        pages[slots // pages.shape[1], slots % pages.shape[1]] = values


def unit_scales(keys: torch.Tensor) -> torch.Tensor:
    """What back ends get with unscaled keys."""
    return torch.full(keys.shape[:2], 1, dtype=torch.float32, device=keys.device)


def most_blocks(config: IndexerConfig) -> int:
    return checks.INT32_MAX // config.page_keys  # slots are int32


def _paged(name: str, tensor: torch.Tensor, page_keys: int, width: int) -> torch.Tensor:
    """`tensor` as [blocks, page_keys, width], never copied."""
    if tensor.ndim == 4 and tensor.shape[2] == 1:  # a head axis, as vLLM hands its cache to kernels
        tensor = tensor.squeeze(2)
    if tensor.ndim == 2 and tensor.shape[1] == width and tensor.shape[0] % page_keys == 0:
        tensor = tensor.unflatten(0, (tensor.shape[0] // page_keys, page_keys))
    if tensor.ndim != 3 or tensor.shape[1:] != (page_keys, width):
        raise ValueError(
            f"{name} must have shape [blocks, {page_keys}, {width}] or [blocks * {page_keys}, {width}], "
            f"got {list(tensor.shape)}"
        )
    if not tensor[:1].is_contiguous() or (tensor.shape[0] > 1 and tensor.stride(0) < page_keys * width):
        raise ValueError(
            f"each block of {name} must be contiguous and apart from the next, got strides {tensor.stride()}"
        )
    return tensor


def _check_packed_alignment(config: IndexerConfig, pages: torch.Tensor) -> None:
    sizes = (config.page_keys * config.head_dim, pages.stride(0), pages.storage_offset())
    if any(size % 4 for size in sizes):
        raise ValueError(
            f"keys must leave its FP32 scales aligned: key bytes a block, block stride and storage offset "
            f"must be multiples of 4, got {sizes}"
        )
