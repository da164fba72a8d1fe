"""The kernels' source, and the sizes that it shares with the code that launches them."""

from importlib import resources
from struct import Struct

from dsa_indexer.backend import MIN_AMAX

HEAD_COUNTS, HEAD_DIM = (32, 64), 128
FILES = ("hardware.cuh", "warps.cuh", "quantize.cu", "score.cu", "select.cu")

# Each kernel takes one struct: pointers, then 64-bit strides, then 32-bit integers.
KERNELS = {
    "store_keys": Struct("4Q4q5i"),
    "quantize_queries": Struct("4Q5q4i"),
    "score_keys": Struct("8Q4q6i"),
    "select_best": Struct("3Q3q5i"),
}
Grid = tuple[int, int, int, int]
"""Clusters, blocks in a cluster, threads in a block, and its bytes of shared memory."""

MOST_SHARED_BYTES = 227 << 10
QUANTIZING_THREADS, QUANTIZING_LANES = 256, 8
SCORING_THREADS, STAGES = 384, 12
SCORING_SHARED_BYTES = STAGES * 17024 + 1024
MOST_SCORED_ROWS = 32768  # in one launch
SELECTION_SHARED_BYTES = 41136  # before the bitmap
LIST = 4096  # scores near the cut-off that a block can hold; also the largest k
SPAN = 512  # scores that a warp marks at once
LONGEST_UNSAMPLED = 16384
LONGEST_UNSHARED = 8192  # a cluster leaves a row this short to one block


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
        "SELECTION_SHARED_BYTES": SELECTION_SHARED_BYTES,
        "LIST": LIST,
        "SPAN": SPAN,
        "LONGEST_UNSAMPLED": LONGEST_UNSAMPLED,
        "LONGEST_UNSHARED": LONGEST_UNSHARED,
    }
    folder = resources.files("dsa_indexer.cuda.hopper")
    definitions = [f"constexpr auto {name} = {value};" for name, value in constants.items()]
    return "\n".join([*definitions, *(f'#line 1 "{name}"\n{folder.joinpath(name).read_text()}' for name in files)])
