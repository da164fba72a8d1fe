// Lays a row's bins over the narrow range in which a sample puts its cut-off.

#pragma once

#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/scores.cuh"
#include "selection/two_pass/shared.cuh"

namespace selection::two_pass {

// Two scores for a thread, the same in every block. It passes over the first key, which a model often scores far
// above the rest.
struct Sample {
  const float* places[2];
  float values[2];
  int size;

  DEVICE Sample(const Arguments& args, Scores row) {
    const int candidates = uint32_t(row.count - 1) / SAMPLE_STRIDE, stride = args.sample_start ? 1 : SAMPLE_STRIDE;
    size = min(candidates, 2 * blockDim.x);
    const float step = candidates * reciprocal(size);
    const float phase = (threadIdx.x % 16 + 0.5f) / 16;  // or all could lie alike in their pages
#pragma unroll
    for (int i = 0; i < 2; ++i)
      places[i] = opaque(row.values + uint32_t(args.sample_start + int(fmaf(index(i) + phase, step, 1)) * stride));
  }

  static DEVICE int index(int i) { return threadIdx.x + i * blockDim.x; }

  DEVICE void load() {
#pragma unroll
    for (int i = 0; i < 2; ++i) values[i] = index(i) < size ? *places[i] : not_a_number();
  }
};

// The warp turns the histogram of a sample, which reaches from `least` to `most`, into the row's ruler.
DEVICE Ruler around_rank(float rank, int size, float least, float most) {
  // How many of the best a sample holds is near Poisson, whose square root is near normal, with a deviation of a half.
  const float root = square_root(rank), low_root = fmaxf(root - SAMPLE_DEVIATIONS / 2, 0);
  const float high_root = root + SAMPLE_DEVIATIONS / 2, last_rank = high_root * high_root;
  const float through = sum_through_lane(shared().sample_bins[SAMPLE_BINS - 1 - lane_index()]);
  const int bins_above = __popc(__ballot_sync(ALL_LANES, through <= low_root * low_root));
  const int bins_reached = last_rank < size ? __popc(__ballot_sync(ALL_LANES, through < last_rank)) : 2 * SAMPLE_BINS;
  const float width = (most - least) * (1.0f / (SAMPLE_BINS - 1));
  const float low = fmaf(-0.5f - bins_reached, width, most), high = fmaf(0.5f - bins_above, width, most);
  // If the sample holds few of the best, the cut-off may lie beyond them all.
  const float beyond = fmaxf(5 * reciprocal(fmaxf(rank, 0.25f)) - 0.4f, 0);
  return Ruler::between(low, fmaf(high - low, beyond, high));
}

DEVICE Ruler lay_bins(const Sample& sample, int count, int topk) {
  const auto finite = [](float value) { return fabsf(value) < from_ordinal(INFINITE) ? value : not_a_number(); };
  const float one = finite(sample.values[0]), other = finite(sample.values[1]);
  const int low = __reduce_min_sync(ALL_LANES, to_ordinal(fminf(fminf(one, other), from_ordinal(INFINITE))));
  const int high = __reduce_max_sync(ALL_LANES, to_ordinal(fmaxf(fmaxf(one, other), from_ordinal(-INFINITE))));
  if (lane_index() == 0) shared().warp_lows[threadIdx.x / 32] = low, shared().warp_highs[threadIdx.x / 32] = high;
  __syncthreads();
  const int warp = min(lane_index(), blockDim.x / 32 - 1);
  const float least = from_ordinal(__reduce_min_sync(ALL_LANES, shared().warp_lows[warp]));
  const float most = from_ordinal(__reduce_max_sync(ALL_LANES, shared().warp_highs[warp]));
  const Ruler coarse = Ruler::between(least, most);
#pragma unroll
  for (float value : sample.values) count_code(shared().sample_bins, coarse.code<SAMPLE_BINS>(value));
  __syncthreads();
  if (warp_index() == 0) {
    const Ruler ruler = around_rank(topk * sample.size * reciprocal(count), sample.size, least, most);
    if (lane_index() == 0) shared().ruler = ruler;
  }
  __syncthreads();
  return shared().ruler;
}

}  // namespace selection::two_pass
