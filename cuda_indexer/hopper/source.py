"""The kernels' source, and the sizes that it shares with the code that launches them."""

from importlib import resources
from struct import Struct

from dsa_indexer.backend import MIN_AMAX

HEAD_COUNTS, HEAD_DIM = (32, 64), 128
FILES = (
    *("hardware.cuh", "warps.cuh", "quantize.cu", "score.cu", "decode.cu"),
    *("selection.cuh", "cutoff.cu", "marks.cu", "results.cu", "select.cu"),
)

# Each kernel takes one struct: pointers, then 64-bit strides, then 32-bit integers.
KERNELS = {
    "store_keys": Struct("4Q4q5i"),
    "quantize_queries": Struct("4Q5q4i"),
    "score_keys": Struct("8Q5q7i"),
    "score_decodes": Struct("8Q5q7i"),
    "select_best": Struct("3Q3q6i"),
}
Grid = tuple[int, int, int, int]
"""Clusters, blocks in a cluster, threads in a block, and its bytes of shared memory."""

MOST_SHARED_BYTES = 227 << 10
QUANTIZING_THREADS, QUANTIZING_LANES = 256, 8

SCORING_THREADS, STAGES = 384, 12
SCORING_SHARED_BYTES = STAGES * 17024 + 1280
MOST_SCORED_ROWS = 32768  # in one launch

DECODING_THREADS, DECODING_SHARED_BYTES = 512, 109952
WARP_KEYS = 16  # that a warp copies at once, from one page
HELD_VECTORS = 256  # a request's tokens times heads, for one pass over its keys

SELECTION_SHARED_BYTES = 41696  # before the bitmap
LIST = 4096  # scores near the cut-off that a block can hold; also the largest k
SAMPLE_STRIDE = 16  # the scorers copy one score in this many to a row's sample
SPAN = 1024  # scores that a warp holds at once
MOST_BLOCKS = 8  # in a cluster


def text(heads: int, files: tuple[str, ...] = FILES) -> str:
    constants = {
        "HEADS": heads,
        "DIM": HEAD_DIM,
        "MIN_AMAX": f"{MIN_AMAX}f",
        "QUANTIZING_THREADS": QUANTIZING_THREADS,
        "QUANTIZING_LANES": QUANTIZING_LANES,
        "SCORING_THREADS": SCORING_THREADS,
        "STAGES": STAGES,
        "SCORING_SHARED_BYTES": SCORING_SHARED_BYTES,
        "MOST_SCORED_ROWS": MOST_SCORED_ROWS,
        "DECODING_THREADS": DECODING_THREADS,
        "DECODING_SHARED_BYTES": DECODING_SHARED_BYTES,
        "WARP_KEYS": WARP_KEYS,
        "HELD_VECTORS": HELD_VECTORS,
        "SELECTION_SHARED_BYTES": SELECTION_SHARED_BYTES,
        "LIST": LIST,
        "SAMPLE_STRIDE": SAMPLE_STRIDE,
        "SPAN": SPAN,
        "MOST_BLOCKS": MOST_BLOCKS,
    }
    folder = resources.files("dsa_indexer.cuda.hopper")
    definitions = [f"constexpr auto {name} = {value};" for name, value in constants.items()]
    return "\n".join([*definitions, *(f'#line 1 "{name}"\n{folder.joinpath(name).read_text()}' for name in files)])
