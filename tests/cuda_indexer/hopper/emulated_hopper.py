"""Runs the Hopper kernels' own source on the CPU, behind the real pipeline."""

import ctypes
import functools
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

from dsa_indexer.cuda import choice, target
from dsa_indexer.cuda.hopper import compiler, source
from dsa_indexer.cuda.hopper.pipeline import HopperPipeline

MULTIPROCESSORS = 7
COMPILE = "g++ -x c++ - -std=c++17 -O2 -march=native -shared -fPIC -w -fno-strict-aliasing -fwrapv -ffp-contract=off"
COMPILE += " -fcf-protection=none -U_FORTIFY_SOURCE -fsanitize=alignment -fsanitize-undefined-trap-on-error"


@functools.cache
def library(heads):
    header = Path(__file__).with_suffix(".h").read_text()
    entries = [f'extern "C" void call_{name}(const void* bytes) {{ call({name}, bytes); }}' for name in source.KERNELS]
    text = "\n".join([header, source.text(heads, source.FILES[1:]), *entries])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*COMPILE.split(), "-o", f"{folder}/kernels.so"], input=text, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


def narrowed(heads):
    """Whether the last launch made a histogram of ordinals, which alone takes atomic minima."""
    return ctypes.c_uint32.in_dll(library(heads), "atomic_minima").value > 0


class Launcher(nullcontext):
    def __init__(self, heads):
        super().__init__()
        self.library = library(heads)

    def launch(self, kernel, grid, arguments):
        assert min(grid[:3]) > 0
        assert grid[3] <= source.MOST_SHARED_BYTES
        packed = source.KERNELS[kernel].pack(*arguments).ljust(256)
        assert self.library.launch(getattr(self.library, f"call_{kernel}"), packed, *grid) == 0, "deadlock"

    def clusters_at_once(self, grid):
        return 8 // grid[1]


def emulate(monkeypatch):
    """Makes `Indexer(config, "cpu", "cuda")` choose the Hopper kernels wherever an H100 would."""
    interpreter, triton = target.describe("cpu"), choice.TritonPipeline
    monkeypatch.setattr(
        choice, "TritonPipeline", lambda config, cpu, _, scratch: triton(config, cpu, interpreter, scratch)
    )
    monkeypatch.setattr(target, "describe", lambda device: target.for_capability((9, 0), MULTIPROCESSORS))
    monkeypatch.setattr(compiler, "absence", lambda: None)
    monkeypatch.setattr(HopperPipeline, "_launcher", property(lambda self: Launcher(self.config.num_heads)))
