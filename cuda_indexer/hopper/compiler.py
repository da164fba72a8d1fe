"""Compiles the kernels with NVRTC. The result is kept in Triton's cache, so a warmup cache holds it too."""

import functools
import hashlib
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from dsa_indexer.cuda.hopper import source

ARCHITECTURE, BINARY = "sm_90a", "dsa_indexer_hopper.cubin"
OLDEST_NVRTC = (12, 8)


@functools.cache
def absence() -> str | None:
    """Why the kernels cannot be compiled here, if they cannot."""
    try:
        from cuda.core import Program  # noqa: F401
    except ImportError:
        return 'cuda-core is not installed: pip install "dsa-indexer[hopper]"'
    try:
        version = _nvrtc_version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC does not load: {error}"
    return None if version >= OLDEST_NVRTC else f"NVRTC is {version}, older than {OLDEST_NVRTC}"


def binary(heads: int) -> bytes:
    text = source.text(heads)
    cache = get_cache_manager(hashlib.sha256(f"{ARCHITECTURE} {_nvrtc_version()} {text}".encode()).hexdigest())
    if path := cache.get_file(BINARY):
        return Path(path).read_bytes()
    from cuda.core import Program, ProgramOptions

    built = bytes(Program(text, "c++", ProgramOptions(arch=ARCHITECTURE, std="c++17")).compile("cubin").code)
    cache.put(built, BINARY)
    return built


def _nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor
