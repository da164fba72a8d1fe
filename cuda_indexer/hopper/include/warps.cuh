// What threads work out together.

#pragma once

#include "include/ptx/base.cuh"
#include "include/ptx/thread.cuh"

constexpr uint32_t ALL_LANES = 0xFFFFFFFF;

struct Prefix {
  int before, total;
};

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same in every lane.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

DEVICE int ceil_div(int value, int divisor) { return uint32_t(value + divisor - 1) / uint32_t(divisor); }

DEVICE int over_power_of_two(int value, int divisor) { return value >> (31 - __clz(divisor)); }

DEVICE float greatest(float4 four) { return fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)); }

DEVICE int warp_sum(int value) { return __reduce_add_sync(ALL_LANES, value); }

DEVICE int sum_through_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value = add_earlier_lane(value, distance);
  return value;
}

// The sum of the lanes below `own`, and of all.
DEVICE Prefix prefix_at(int value, int own) { return {warp_sum(lane_index() < own ? value : 0), warp_sum(value)}; }

// The sum of the block's earlier threads, and of all. A barrier must come between two calls.
DEVICE Prefix prefix_in_block(int value, int (&warp_sums)[32]) {
  const int through = sum_through_lane(value), warp = threadIdx.x / 32;
  if (lane_index() == 31) warp_sums[warp] = through;
  __syncthreads();
  const Prefix warps = prefix_at(lane_index() < blockDim.x / 32 ? warp_sums[lane_index()] : 0, warp);
  return {warps.before + through - value, warps.total};
}

// Where a block's part begins, when the grid shares `total` out evenly.
DEVICE int share_start(int total, uint32_t block) {
  const uint32_t fraction = 0x7FFFFFFF / gridDim.x + 1;  // of 2^31, rounded up
  return min(int(uint64_t(total) * (block * fraction) >> 31), total);
}
