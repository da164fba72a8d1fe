"""Runs the Hopper kernels' own source on the CPU, behind the real pipeline."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

from dsa_indexer.budget import Scratch
from dsa_indexer.cuda import choice, target
from dsa_indexer.cuda.hopper.pipeline import HopperPipeline
from dsa_indexer.cuda.hopper.runtime import compiler
from dsa_indexer.cuda.hopper.runtime.build import MOST_SHARED_BYTES, SOURCES, shared_bytes
from dsa_indexer.cuda.hopper.selection import launch as selection

MULTIPROCESSORS = 7
COMPILE = "g++ -x c++ - -std=c++17 -O2 -march=native -shared -fPIC -w -fno-strict-aliasing -fwrapv -ffp-contract=off"
COMPILE += " -fcf-protection=none -U_FORTIFY_SOURCE -fsanitize=alignment -fsanitize-undefined-trap-on-error"


@functools.cache
def library(build):
    """The build's shared library, and its bytes."""
    entries = [
        f'extern "C" void call_{kernel.name}(const void* bytes) {{ call({kernel.name}, bytes); }}'
        for kernel in build.kernels
    ]
    text = "\n".join([Path(__file__).with_suffix(".h").read_text(), f'#include "{build.main_file}"', *entries])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build.write_header(folder)
        (folder / "include" / "ptx").mkdir(parents=True)
        for header in (SOURCES / "include" / "ptx").iterdir():  # found first, and empty: the emulation replaces them
            (folder / "include" / "ptx" / header.name).touch()
        command = [*COMPILE.split(), "-I", folder, "-I", SOURCES, "-o", folder / "kernels.so"]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(folder / "kernels.so"), (folder / "kernels.so").read_bytes()


def narrowed():
    """Whether the last selection fell back on a search by radix."""
    return ctypes.c_uint32.in_dll(library(selection.BUILD)[0], "radix_steps").value > 0


class Launcher(nullcontext):
    def __init__(self, builds):
        super().__init__()
        self.builds = {kernel: build for build in builds for kernel in build.kernels}

    def launch(self, kernel, grid, arguments):
        loaded, binary = library(self.builds[kernel])
        shared = shared_bytes(binary, kernel) + grid.more_shared_bytes
        assert min(grid[:3]) > 0
        assert shared <= MOST_SHARED_BYTES
        packed = kernel.layout.pack(*arguments)
        assert loaded.launch(getattr(loaded, f"call_{kernel.name}"), packed, *grid[:3], shared) == 0, "deadlock"

    def swizzled_map(self, *fields):
        return struct.pack("5q", *fields)

    def clusters_at_once(self, kernel, grid):
        assert grid.blocks > 1  # the driver may refuse a launch that names no cluster
        return 8 // grid.blocks


def take_aligned(scratch):
    """As a GPU's allocator aligns it."""
    if not scratch._buffers or scratch._buffers[-1].numel() < scratch.wanted:
        memory = torch.empty(scratch.wanted + 256, dtype=torch.uint8)
        scratch._buffers.append(memory[-memory.data_ptr() % 256 :][: scratch.wanted])
    return scratch._buffers[-1]


def emulate(monkeypatch):
    """Makes `Indexer(config, "cpu", "cuda")` choose the Hopper kernels wherever an H100 would."""
    interpreter, triton = target.describe("cpu"), choice.TritonPipeline
    monkeypatch.setattr(
        choice, "TritonPipeline", lambda config, cpu, *given: triton(config, cpu, interpreter, *given[1:])
    )
    monkeypatch.setattr(target, "describe", lambda device, *_: target.for_capability((9, 0), MULTIPROCESSORS))
    monkeypatch.setattr(Scratch, "take", take_aligned)
    monkeypatch.setattr(compiler, "absence", lambda: None)
    monkeypatch.setattr(HopperPipeline, "_launcher", property(lambda self: Launcher(self.builds)))
