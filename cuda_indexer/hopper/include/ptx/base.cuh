// What NVRTC has no header for. This folder holds all that is particular to the GPU, and the tests emulate it.

#pragma once

#define DEVICE __device__ __forceinline__
#define DEVICE_DATA __device__
#define DEVICE_CALL __device__ __noinline__
#define KERNEL(threads) extern "C" __global__ __launch_bounds__(threads, 1) void
#define KERNEL_WITHIN(registers) extern "C" __global__ __maxnreg__(registers) void

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
