"""Compiles for sm_80 whatever Triton compiled or loaded in this process, with the same constants and options."""

from concurrent.futures import ThreadPoolExecutor

import triton
from triton.compiler import CompiledKernel

from tests.cuda_indexer.offline import AbsentGpu

# The others are derived from the target.
OPTIONS = ("num_warps", "num_ctas", "num_stages", "maxnreg", "enable_fp_fusion", "debug")
THREADS = 6


def record():
    """The result fills as kernels appear. No hook of Triton's sees those that bypass `JITFunction`."""
    built, construct = {}, CompiledKernel.__init__

    def construct_and_record(kernel, *args, **kwargs):
        construct(kernel, *args, **kwargs)
        built[kernel.hash] = kernel

    CompiledKernel.__init__ = construct_and_record
    return built


def rebuild(built):
    """Triton launches nothing afterwards: kernels may ask the driver for their target, so it is replaced."""
    triton.runtime.driver.set_active(AbsentGpu(80))
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(_rebuild, list(built.values())))


def _rebuild(kernel):
    build = {"name": kernel.name, "module": kernel.src.fn.__module__, "shared": 0, "error": None}
    if kernel.metadata.launch_pdl:
        return build | {"error": "programmatic dependent launch needs sm_90"}
    try:
        options = {name: getattr(kernel.metadata, name) for name in OPTIONS}
        rebuilt = triton.compile(kernel.src, AbsentGpu(80).get_current_target(), options)
    except Exception as error:
        return build | {"error": str(error)[-300:] or repr(error)}
    return build | {"shared": rebuilt.metadata.shared}
