"""Defines and launches the kernels of quantization.cu."""

import functools
from typing import TYPE_CHECKING, Annotated, NamedTuple

import torch

from dsa_indexer.checks import FP8
from dsa_indexer.config import IndexerConfig
from dsa_indexer.cuda.hopper.runtime.build import Build, Grid, Int32, Int64, Kernel
from dsa_indexer.intmath import ceil_div
from dsa_indexer.key_format import MIN_AMAX

if TYPE_CHECKING:
    from dsa_indexer.cuda.hopper.runtime.driver import Launcher

THREADS = 256
LANES = 8  # that share a vector
FORMAT_NAMES = {torch.float32: "FP32", torch.bfloat16: "BF16", torch.float16: "FP16", FP8: "FP8"}
FORMATS = {dtype: number for number, dtype in enumerate(FORMAT_NAMES)}


class KeyArguments(NamedTuple):
    """Strides count elements."""

    k: Annotated[int, "const uint8_t*"]
    slots: Annotated[int, "const int*"]
    keys: Annotated[int, "uint8_t*"]
    scales: Annotated[int, "float*"]
    row_stride: Int64
    dim_stride: Int64
    key_page_stride: Int64
    scale_page_stride: Int64
    rows: Int32
    capacity: Int32  # a key whose slot is not below this is dropped
    page_keys: Int32
    format: Int32
    power_of_two: Int32


class QueryArguments(NamedTuple):
    q: Annotated[int, "const uint8_t*"]
    weights: Annotated[int, "const uint8_t*"]
    q_out: Annotated[int, "uint8_t*"]
    weights_out: Annotated[int, "float*"]
    row_stride: Int64
    head_stride: Int64
    dim_stride: Int64
    weight_row_stride: Int64
    weight_head_stride: Int64
    rows: Int32
    format: Int32
    weight_format: Int32
    power_of_two: Int32


STORE_KEYS = Kernel("store_keys", KeyArguments)
QUANTIZE_QUERIES = Kernel("quantize_queries", QueryArguments)


@functools.cache
def build(heads: int, dim: int) -> Build:
    formats = {name: FORMATS[dtype] for dtype, name in FORMAT_NAMES.items()}
    constants = {"HEADS": heads, "DIM": dim, "THREADS": THREADS, "LANES": LANES, "MIN_AMAX": MIN_AMAX, **formats}
    return Build("quantization", constants, (STORE_KEYS, QUANTIZE_QUERIES))


class Quantizer:
    def __init__(self, config: IndexerConfig) -> None:
        self.build = build(config.num_heads, config.head_dim)
        self._heads, self._q_bytes = config.num_heads, config.num_heads * config.head_dim
        self._page_keys, self._power_of_two = config.page_keys, config.key_format.power_of_two_scales

    def store(
        self, launcher: "Launcher", k: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, scales: torch.Tensor
    ) -> None:
        rows, (row_stride, dim_stride) = k.shape[0], k.stride()
        arguments = KeyArguments(
            k.data_ptr(),
            slots.data_ptr(),
            keys.data_ptr(),
            scales.data_ptr(),
            row_stride,
            dim_stride,
            keys.stride()[0],  # key_page_stride
            scales.stride()[0],  # scale_page_stride
            rows,
            scales.numel(),  # capacity
            self._page_keys,
            FORMATS[k.dtype],  # format
            self._power_of_two,
        )
        launcher.launch(STORE_KEYS, _grid(rows), arguments)

    def queries(
        self, launcher: "Launcher", q: torch.Tensor, weights: torch.Tensor, first_row: int, rows: int, space: int
    ) -> tuple[int, int]:
        """Where the rows' contiguous FP8 queries and FP32 weights are: in `space`, unless they came that way."""
        q_strides, weight_strides, q_dtype, weight_dtype = q.stride(), weights.stride(), q.dtype, weights.dtype
        q_address = q.data_ptr() + first_row * q_strides[0] * q_dtype.itemsize
        weight_address = weights.data_ptr() + first_row * weight_strides[0] * weight_dtype.itemsize
        ready = q_dtype is FP8 and weight_dtype is torch.float32 and q_address % 16 == 0
        if ready and q.is_contiguous() and weights.is_contiguous():
            return q_address, weight_address
        arguments = QueryArguments(
            q_address,
            weight_address,  # weights
            space,  # q_out
            space + rows * self._q_bytes,  # weights_out
            q_strides[0],  # row_stride
            q_strides[1],  # head_stride
            q_strides[2],  # dim_stride
            weight_strides[0],  # weight_row_stride
            weight_strides[1],  # weight_head_stride
            rows,
            FORMATS[q_dtype],  # format
            FORMATS[weight_dtype],  # weight_format
            self._power_of_two,
        )
        launcher.launch(QUANTIZE_QUERIES, _grid(rows * self._heads), arguments)
        return arguments.q_out, arguments.weights_out


@functools.lru_cache(maxsize=1024)
def _grid(vectors: int) -> Grid:
    return Grid(ceil_div(vectors * LANES, THREADS), 1, THREADS)
