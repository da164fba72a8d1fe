"""What each chip does in a second. docs/layer.md gives every constant's source."""

from typing import NamedTuple

VECTOR_BYTES = 256
MATRIX_TILES = (128, 512), (256, 256), (512, 128)  # the results that a matrix engine makes at once
CYCLES_PER_ACCESS = 4  # between a vector core's reads or writes, whether of a vector or of one element
SCAN_STEPS = 12  # a shuffle and an addition for each doubling of a vector's 64 lanes

# thediymaker/gaudi-cookbook measured these on Gaudi 2.
LAUNCH_SECONDS = 74e-6
LAZY_OPERATOR_SECONDS = 15e-6
COLLECTIVE_SECONDS = 70e-6
KERNEL_SECONDS = 2.3e-6
TOPK_CYCLES = 14  # for each element
FUSED_ATTENTION_SHARE = 0.325  # of the matrix engines' peak, with the accurate softmax
FAST_ATTENTION_SHARE = 0.394  # with the one that vllm-gaudi uses


class Rates(NamedTuple):
    bf16_flops: float
    fp8_flops: float
    vector_cycles: float  # of all cores together
    hbm_bytes: float
    sram_bytes: float
    link_bytes: float  # that a card receives from the others in its server


RATES = {
    "GAUDI2": Rates(432e12, 865e12, 43e9, 1945e9, 6554e9, 262e9),
    "GAUDI3": Rates(1678e12, 1678e12, 112e9, 2918e9, 12800e9, 525e9),
}
