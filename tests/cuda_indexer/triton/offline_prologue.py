"""Compiles the prologue and planning kernels for an absent GPU. Run as a program, as `offline.py` is."""

import json
import sys

from dsa_indexer.cuda.triton import planning, prologue
from tests.cuda_indexer import offline
from tests.cuda_indexer.triton import prologue_inputs
from tests.cuda_indexer.triton.test_planning import random_step


def compile_all(native):
    for tokens in (1, 16, 17):
        for index_heads, interleaved in ((64, False), (32, True), (0, False)):
            prologue.prepare_queries(*prologue_inputs.queries(tokens, 16, index_heads, interleaved), native)
        for layer in ((None, False), ("auto", None), ("auto", False), ("fp8_ds_mla", True, True)):
            prologue.prepare_keys(*prologue_inputs.keys(tokens, *layer), native)
    for seed in range(20):
        planning.expand_lengths(random_step(seed, 1 + seed, broken=False))


if __name__ == "__main__":
    capability = int(sys.argv[1])
    offline.pretend(capability)
    compile_all(native=capability > 80)
    print(json.dumps([(each.name, each.metadata.shared, "e4m3" in each.asm["ptx"]) for each in offline.built()]))
