// A row's scores, their order, and how a warp holds them.

#pragma once

#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py

namespace selection {

constexpr float SAMPLE_DEVIATIONS = 4.5f;  // by which a sample may mislead at no cost
constexpr int INFINITE = 0x7F800000, NOT_A_NUMBER = 0x7FC00000;

DEVICE float not_a_number() { return __int_as_float(NOT_A_NUMBER); }

// Scores that start on 16 bytes, and may be read up to the next 16.
struct Scores {
  const float* values;
  int count;
};

// How many scores lie above a range or a bin, and inside it.
struct alignas(8) Tally {
  int above, inside;
};

// Consecutive floats get consecutive integers, and both zeros get 0. NaN lies beyond the infinities.
DEVICE int to_ordinal(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? 0x80000000u - bits : bits;
}

DEVICE float from_ordinal(int ordinal) { return __int_as_float(ordinal < 0 ? -ordinal | 0x80000000 : ordinal); }

// SPAN scores in a warp's registers. Eight lanes hold eight lines of 32, each lane four scores of each line.
struct Span {
  float values[32];

  static DEVICE int lane_start(int first) { return first + lane_index() / 8 * 256 + lane_index() % 8 * 4; }

  // Stale scores follow the last, and then NaN.
  DEVICE void load(Scores scores, int first) {
    const float4* source = reinterpret_cast<const float4*>(opaque(scores.values + lane_start(first)));
    const auto load_lines = [&](bool whole) {
#pragma unroll
      for (int line = 0; line < 8; ++line) {
        const float nan = not_a_number();
        float4 four = {nan, nan, nan, nan};
        if (whole || 32 * line < scores.count - lane_start(first)) four = source[8 * line];
        values[4 * line] = four.x, values[4 * line + 1] = four.y;
        values[4 * line + 2] = four.z, values[4 * line + 3] = four.w;
      }
    };
    if (first + SPAN <= scores.count) load_lines(true);
    else load_lines(false);
  }

  // As `load`, with NaN in the groups whose maxima lie below `low`. Lane i brings the two of line i.
  DEVICE void load_reaching(Scores scores, int first, float2 maxima, float low) {
    const uint32_t even = __ballot_sync(ALL_LANES, maxima.x >= low), odd = __ballot_sync(ALL_LANES, maxima.y >= low);
    const uint32_t wanted = (lane_index() & 4 ? odd : even) >> (lane_index() & 24);
    const float4* source = reinterpret_cast<const float4*>(opaque(scores.values + lane_start(first)));
#pragma unroll
    for (int line = 0; line < 8; ++line) {
      const float nan = not_a_number();
      float4 four = {nan, nan, nan, nan};
      if (wanted >> line & 1) four = source[8 * line];
      values[4 * line] = four.x, values[4 * line + 1] = four.y;
      values[4 * line + 2] = four.z, values[4 * line + 3] = four.w;
    }
  }

  DEVICE void blank_stale_scores(Scores scores, int first) {
    const int left = scores.count - lane_start(first);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      if (i % 4 && i / 4 * 32 + i % 4 >= left) values[i] = not_a_number();
  }

  // Lane i receives a bit for each score of line i.
  template <class Test> DEVICE uint32_t flags(Test test) const {
    // They are summed into the mantissas of 2^23, since the integer unit is half as fast, and busy comparing.
    float halves[2] = {1 << 23, 1 << 23};
#pragma unroll
    for (int i = 0; i < 32; ++i) halves[i / 16] = fmaf(float(test(values[i])), float(1 << i % 16), halves[i / 16]);
    return by_line(__float_as_int(halves[0]) & 0xFFFF | __float_as_int(halves[1]) << 16);
  }

  // From a bit for each of a lane's values.
  static DEVICE uint32_t by_line(uint32_t word) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      const uint32_t lower = 0xFFFFFFFF / ((1 << 4 * distance) + 1), other = __shfl_xor_sync(ALL_LANES, word, distance);
      const bool upper = lane_index() & distance;
      const uint32_t kept = upper ? ~lower : lower;
      word = word & kept | __funnelshift_r(other, other, upper ? 4 * distance : 32 - 4 * distance) & ~kept;
    }
    return word;
  }
};
static_assert(SPAN == 32 * 32);

DEVICE int held_scores() { return blockDim.x / 32 * SPAN; }  // in a block's registers

// Clears the `count` highest of the set bits.
DEVICE uint32_t without_last(uint32_t bits, int count) {
  if (count >= __popc(bits)) return 0;
#pragma unroll 1
  for (; count > 0; --count) bits ^= 0x80000000u >> __clz(bits);
  return bits;
}

DEVICE int64_t own_row() { return gridDim.x - 1 - blockIdx.x; }  // a prefill's longest rows first

}  // namespace selection
