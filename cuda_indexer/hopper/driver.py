"""Loads the kernels and launches them on PyTorch's current stream, through the driver."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from cuda.bindings import driver

from dsa_indexer.cuda.hopper import compiler
from dsa_indexer.cuda.hopper.source import KERNELS, MOST_SHARED_BYTES, Grid

ARGUMENT_BYTES = 256


def _result(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver failed with {status.name}")
    return value


class _Module:
    def __init__(self, heads: int, device_index: int) -> None:
        image = compiler.binary(heads)
        _result(*driver.cuInit(0))
        self.context = _result(*driver.cuDevicePrimaryCtxRetain(_result(*driver.cuDeviceGet(device_index))))
        _result(*driver.cuCtxPushCurrent(self.context))
        try:
            module = _result(*driver.cuModuleLoadData(image))
            self.functions = {name: _result(*driver.cuModuleGetFunction(module, name.encode())) for name in KERNELS}
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            for function in self.functions.values():
                _result(*driver.cuFuncSetAttribute(function, attribute, MOST_SHARED_BYTES))
            # All of it, so that selection's blocks can start beside this kernel's and wait there.
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            _result(*driver.cuFuncSetAttribute(self.functions["score_decodes"], attribute, 100))
        finally:
            driver.cuCtxPopCurrent()


_module = functools.cache(_Module)


class Launcher:
    """Serves one thread. Launch within `with`, which makes the device current, as it may not be for the caller."""

    def __init__(self, heads: int, device: torch.device) -> None:
        self._index = device.index
        module = _module(heads, device.index)
        self._context, self._functions = module.context, module.functions
        self._prepared = functools.lru_cache(maxsize=4096)(self._prepare)
        self._occupancy = functools.cache(self._ask_occupancy)
        self._arguments = ctypes.create_string_buffer(ARGUMENT_BYTES)
        self._argument_list = ctypes.c_void_p(ctypes.addressof(self._arguments))
        self._argument_list_address = ctypes.addressof(self._argument_list)
        self._stream, self._pushed = 0, False

    def __enter__(self) -> None:
        self._stream = torch._C._cuda_getCurrentRawStream(self._index)
        self._pushed = driver.cuCtxGetCurrent()[1] != self._context
        if self._pushed:
            _result(*driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        if self._pushed:
            driver.cuCtxPopCurrent()

    def launch(self, kernel: str, grid: Grid, arguments: tuple[int, ...]) -> None:
        pack, config, function = self._prepared(kernel, grid, self._stream)
        self._arguments.raw = pack(*arguments)
        (status,) = driver.cuLaunchKernelEx(config, function, self._argument_list_address, 0)
        if status:
            _result(status)

    def clusters_at_once(self, grid: Grid) -> int:
        """Of the selection kernel."""
        return self._occupancy(*grid[1:])

    def _prepare(self, kernel: str, grid: Grid, stream: int) -> tuple[Callable[..., bytes], Any, Any]:
        config = _launch_config(grid)
        config.hStream = stream
        return KERNELS[kernel].pack, config, self._functions[kernel]

    def _ask_occupancy(self, blocks: int, threads: int, shared_bytes: int) -> int:
        config = _launch_config((1, blocks, threads, shared_bytes), early=False)
        return _result(*driver.cuOccupancyMaxActiveClusters(self._functions["select_best"], config))


def _launch_config(grid: Grid, early: bool = True) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.blockDimX, config.sharedMemBytes = grid
    config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    attributes = []
    if early:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    if config.gridDimY > 1:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster = attributes[-1].value.clusterDim
        cluster.x, cluster.y, cluster.z = 1, config.gridDimY, 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
