// Prepares a prefill's queries to be scored by magnitudes.
//
// Since relu(x) = (|x| + x) / 2, a score is the sum of |q . key| under halved weights, plus u . key, where u is the sum
// of the queries under those weights. A magnitude costs no instruction, as relu does. Two FP8 terms stand for u.

#pragma once

#include "include/ptx/dependent_launch.cuh"
#include "include/ptx/numbers.cuh"
#include "include/warps.cuh"
#include "scoring/launch.cuh"  // generated from launch.py

namespace scoring {

constexpr float MOST_TERM_ERROR = 0x1p-8f;  // of the halved magnitudes, so a quarter of what a score may err by
constexpr float SAFE_MAGNITUDE = 0x1p60f;   // within this and its reciprocal, no sum leaves FP32's normal range

constexpr int SLICES = HEADS / SLICE_HEADS;

// What one lane of a scorer needs for a slice of a token's heads.
struct alignas(16) Factors {
  float weights[SLICE_HEADS];
  float term_scales[2];
  float floor;  // of a product, before its magnitude is taken: -inf, or 0 for a token that keeps relu and has no terms
  int seen;
};

// A token's part in scoring by magnitudes.
struct Share {
  uint32_t terms[2][DIM / 4];
  Factors slices[SLICES];
};
static_assert(sizeof(Share) == SHARE_BYTES && SLICE_HEADS == 32 && DIM == 4 * 32);

DEVICE Share* shares(const Arguments& args) { return reinterpret_cast<Share*>(args.shares); }

DEVICE float4 widen_four(uint32_t codes) {
  const float2 low = from_fp8_pair(codes), high = from_fp8_pair(codes >> 16);
  return {low.x, low.y, high.x, high.y};
}

// Of numbers that are not negative. NaN tops them all.
DEVICE float largest_in_warp(const float (&values)[4]) {
  int most = 0;
#pragma unroll
  for (float value : values) most = max(most, __float_as_int(value) & 0x7FFFFFFF);
  return __int_as_float(__reduce_max_sync(ALL_LANES, most));
}

// Rounds `rest` to FP8 under a power of two, and leaves in it what that misses.
DEVICE uint32_t take_term(float (&rest)[4], float scale) {
  const float inverse = __int_as_float((254 << 23) - __float_as_int(scale));
  const uint32_t codes =
      to_fp8_pair(rest[0] * inverse, rest[1] * inverse) | to_fp8_pair(rest[2] * inverse, rest[3] * inverse) << 16;
  const float4 taken = widen_four(codes);
  rest[0] -= taken.x * scale, rest[1] -= taken.y * scale, rest[2] -= taken.z * scale, rest[3] -= taken.w * scale;
  return codes;
}

// The warp fills in the terms, unless they would miss u by too much.
DEVICE bool find_terms(const uint8_t* queries, const float (&weights)[SLICES], uint32_t (&terms)[2],
                       float (&scales)[2]) {
  float rest[4] = {}, magnitudes[4] = {};
#pragma unroll
  for (int head = 0; head < HEADS; ++head) {
    const float half = __shfl_sync(ALL_LANES, weights[head / SLICE_HEADS] / 2, head % SLICE_HEADS);
    const float4 four = widen_four(reinterpret_cast<const uint32_t*>(queries + head * DIM)[lane_index()]);
    const float values[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rest[i] = fmaf(half, values[i], rest[i]), magnitudes[i] = fmaf(fabsf(half), fabsf(values[i]), magnitudes[i]);
  }
  const float top = largest_in_warp(magnitudes);
  if (!(top >= 1 / SAFE_MAGNITUDE && top <= SAFE_MAGNITUDE)) return false;
  // The first term stays within 256, and misses by at most 8. The queries may cancel, down to nothing.
  const float largest = fmaxf(largest_in_warp(rest), top * 0x1p-20f);
  const float first_scale = __int_as_float(__float_as_int(largest) & 0x7F800000) / 128, second_scale = first_scale / 32;
  const uint32_t first = take_term(rest, first_scale), second = take_term(rest, second_scale);
  bool misses = false;
#pragma unroll
  for (int i = 0; i < 4; ++i) misses |= fabsf(rest[i]) > MOST_TERM_ERROR * magnitudes[i];
  if (__ballot_sync(ALL_LANES, misses)) return false;
  terms[0] = first, terms[1] = second, scales[0] = first_scale, scales[1] = second_scale;
  return true;
}

}  // namespace scoring

// A warp takes a token. A decode keeps relu, so that it gets the bits that the decode kernel would give it.
// The last rows go first, which leaves in the L2 cache those that the scorer begins with.
KERNEL(scoring::SHARE_THREADS) prepare_shares(const scoring::Arguments args) {
  using namespace scoring;
  pdl_wait_and_trigger();
  const int row = args.rows - 1 - blockIdx.x * (SHARE_THREADS / 32) - warp_index(), lane = lane_index();
  if (row < 0) return;
  const int seen = args.visible[row];
  if (seen <= args.unscored) return;
  float weights[SLICES];
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) weights[slice] = args.weights[row * HEADS + slice * SLICE_HEADS + lane];
  uint32_t terms[2] = {};
  float scales[2] = {-0.0f, -0.0f};  // adding -0 changes no sum
  const bool has_terms = !args.decoding[row] && find_terms(args.q + row * HEADS * DIM, weights, terms, scales);
  Share& share = shares(args)[row];
  share.terms[0][lane] = terms[0], share.terms[1][lane] = terms[1];
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    Factors& factors = share.slices[slice];
    factors.weights[lane] = has_terms ? weights[slice] / 2 : weights[slice];
    if (lane == 0) {
      factors.term_scales[0] = scales[0], factors.term_scales[1] = scales[1];
      factors.floor = has_terms ? __int_as_float(0xFF800000) : 0, factors.seen = seen;
    }
  }
}
