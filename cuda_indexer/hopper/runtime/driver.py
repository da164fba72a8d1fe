"""Loads the kernels and launches them on PyTorch's current stream, through the driver."""

import ctypes
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from dsa_indexer.cuda.hopper.runtime import compiler
from dsa_indexer.cuda.hopper.runtime.build import MOST_SHARED_BYTES, Build, Grid, Kernel, shared_bytes


class _Loaded(NamedTuple):
    function: Any
    shared_bytes: int


def _result(status: Any, value: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver failed with {status.name}")
    return value


@functools.cache
def _context(device_index: int) -> Any:
    _result(*driver.cuInit(0))
    return _result(*driver.cuDevicePrimaryCtxRetain(_result(*driver.cuDeviceGet(device_index))))


@functools.cache
def _load(build: Build, device_index: int) -> dict[Kernel, _Loaded]:
    binary, loaded, attributes = compiler.binary(build), {}, driver.CUfunction_attribute
    _result(*driver.cuCtxPushCurrent(_context(device_index)))
    try:
        module = _result(*driver.cuModuleLoadData(binary))
        for kernel in build.kernels:
            function = _result(*driver.cuModuleGetFunction(module, kernel.name.encode()))
            settings = {attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: MOST_SHARED_BYTES}
            if kernel.full_carveout:
                settings[attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT] = 100
            for attribute, value in settings.items():
                _result(*driver.cuFuncSetAttribute(function, attribute, value))
            loaded[kernel] = _Loaded(function, shared_bytes(binary, kernel))
    finally:
        driver.cuCtxPopCurrent()
    return loaded


class Launcher:
    """Serves one thread. Launch within `with`, which makes the device current, as it may not be for the caller."""

    def __init__(self, builds: Iterable[Build], device: torch.device) -> None:
        self._index = device.index
        self._context = _context(device.index)
        self._kernels = {kernel: loaded for build in builds for kernel, loaded in _load(build, device.index).items()}
        self._prepared = functools.lru_cache(maxsize=4096)(self._prepare)
        self._occupancy = functools.cache(self._ask_occupancy)
        self._arguments = ctypes.create_string_buffer(max(kernel.layout.size for kernel in self._kernels))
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

    def launch(self, kernel: Kernel, grid: Grid, arguments: tuple[Any, ...]) -> None:
        pack, config, function = self._prepared(kernel, grid, self._stream)
        self._arguments.raw = pack(*arguments)
        (status,) = driver.cuLaunchKernelEx(config, function, self._argument_list_address, 0)
        if status:
            _result(status)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def swizzled_map(address: int, pages: int, page_stride: int, page_rows: int, box_rows: int) -> bytes:
        """Describes pages of 128-byte rows to the copy engine."""
        sizes = [driver.cuuint64_t(each) for each in (128, page_rows, pages)]
        strides = [driver.cuuint64_t(each) for each in (128, page_stride)]
        box, steps = ([driver.cuuint32_t(each) for each in three] for three in ((128, box_rows, 1), (1, 1, 1)))
        status, described = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(sizes),
            address,
            sizes,
            strides,
            box,
            steps,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(_result(status, described).getPtr(), 128)

    def clusters_at_once(self, kernel: Kernel, grid: Grid) -> int:
        return self._occupancy(kernel, grid._replace(clusters=1))

    def _prepare(self, kernel: Kernel, grid: Grid, stream: int) -> tuple[Callable[..., bytes], Any, Any]:
        function, shared = self._kernels[kernel]
        config = _launch_config(grid, shared, dependent_launch=True)
        config.hStream = stream
        return kernel.layout.pack, config, function

    def _ask_occupancy(self, kernel: Kernel, grid: Grid) -> int:
        function, shared = self._kernels[kernel]
        config = _launch_config(grid, shared, dependent_launch=False)
        return _result(*driver.cuOccupancyMaxActiveClusters(function, config))


def _launch_config(grid: Grid, shared: int, dependent_launch: bool) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.blockDimX = grid.clusters, grid.blocks, grid.threads
    config.sharedMemBytes = shared + grid.more_shared_bytes
    config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    attributes = []
    if dependent_launch:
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
