"""Compiles the kernels with NVRTC. The result is kept in Triton's cache, so a warmup cache holds it too."""

import functools
import hashlib
import tempfile
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from dsa_indexer.cuda.hopper.runtime.build import SOURCES, Build

ARCHITECTURE = "sm_90a"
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


def binary(build: Build) -> bytes:
    inputs = ARCHITECTURE, _nvrtc_version(), build.header(), [path.read_bytes() for path in build.sources()]
    cache = get_cache_manager(hashlib.sha256(repr(inputs).encode()).hexdigest())
    name = f"dsa_indexer_{build.operation}.cubin"
    # A machine that lost power can leave an empty file.
    if (path := cache.get_file(name)) and (kept := Path(path).read_bytes()):
        return kept
    built = compile_file(build, build.main_file)
    cache.put(built, name)
    return built


def compile_file(build: Build, path: Path) -> bytes:
    from cuda.core import Program, ProgramOptions

    with tempfile.TemporaryDirectory() as generated:
        build.write_header(Path(generated))
        options = ProgramOptions(arch=ARCHITECTURE, std="c++17", include_path=[generated, str(SOURCES)])
        text = f'#include "{path.relative_to(SOURCES).as_posix()}"'
        return bytes(Program(text, "c++", options).compile("cubin").code)


def _nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor
