// What a warp's lanes work out together.

constexpr uint32_t ALL_LANES = 0xFFFFFFFF;

struct Prefix {
  int before, total;
};

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is the same in every lane.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

DEVICE int ceil_div(int value, int divisor) { return uint32_t(value + divisor - 1) / uint32_t(divisor); }

DEVICE int over_power_of_two(int value, int divisor) { return value >> (31 - __clz(divisor)); }

DEVICE int warp_sum(int value) { return __reduce_add_sync(ALL_LANES, value); }

DEVICE int sum_through_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sum of the lanes below `own`, and of all.
DEVICE Prefix prefix_at(int value, int own) { return {warp_sum(lane_index() < own ? value : 0), warp_sum(value)}; }
