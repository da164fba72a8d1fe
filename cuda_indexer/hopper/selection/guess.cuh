// Guesses a range of scores that holds a row's cut-off. Its `inside` estimates how many the range holds.
// Both ways leave the warp's first scores of the block's part in `span`.

#pragma once

#include "include/ptx/dependent_launch.cuh"
#include "include/warps.cuh"
#include "selection/cutoff.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/shared.cuh"

namespace selection {

constexpr int SAMPLED_AT_ONCE = 8;  // fours of scores, for a thread

// From all the scores of a row that the block's registers hold.
DEVICE Range guess_from_row(const Arguments& args, Scores row, Span& span) {
  const int first = warp_index() * SPAN;
  const float nan = not_a_number();
  float4 some = {nan, nan, nan, nan};
  pdl_wait_and_trigger();
  if (first < row.count)
    span.load(row, first), some = {span.values[0], span.values[8], span.values[16], span.values[24]};
  const auto ruler = lay_bins(some);
  if (first < row.count) {
#pragma unroll
    for (float value : span.values) atomicAdd(&shared().guess_bins[ruler.bin(value)], 1);
  }
  Range range = ruler.ordinals(find_bins(shared().guess_bins, args.topk, args.topk + STALE_SCORES, 1));
  range.inside = min(range.inside, row.count - range.above);  // the lowest bin has the spans' NaN too
  return range;
}

// The best of every `blockDim.x`-th four, from the thread's own on, place by place. From `first_spaced` on,
// every other four is passed over.
template <bool SPACED> DEVICE float4 strided_maxima(const float4* fours, int count, int first_spaced) {
  const float nan = not_a_number();
  float4 most = {nan, nan, nan, nan};
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += SAMPLED_AT_ONCE * blockDim.x) {
    float4 loaded[SAMPLED_AT_ONCE];
#pragma unroll
    for (int i = 0, place = first; i < SAMPLED_AT_ONCE; ++i, place += blockDim.x) {
      const int own = place < count ? place : first;
      loaded[i] = fours[SPACED ? max(own, 2 * own - first_spaced) : own];
    }
#pragma unroll
    for (float4 four : loaded)
      most = {fmaxf(most.x, four.x), fmaxf(most.y, four.y), fmaxf(most.z, four.z), fmaxf(most.w, four.w)};
  }
  return most;
}

// From the scorer's sample. Only each thread's four maxima are counted, since few of the best scores share one.
template <bool BY_MAXIMA> DEVICE Range guess_from_sample(const Arguments& args, const Part& part, Span& span) {
  const float* sample = part.row.values + part.carried + args.sample_start - part.carried / SAMPLE_STRIDE;
  const int fours = part.row.count / (4 * SAMPLE_STRIDE);
  // How many of the best a sample holds is near Poisson, whose square root is near normal, with a deviation of a half.
  const float rank = float(args.topk) / SAMPLE_STRIDE, root = rank * rsqrtf(rank);
  const float sharing = fmaxf(__fdividef(1, 4 * blockDim.x) - __fdividef(1, 4 * fours), 0);  // a pair's chance of it
  const auto among_maxima = [&](float root) { return int(root * root * (1 - sharing * root * root / 2)); };
  const int first_rank = among_maxima(fmaxf(root - SAMPLE_DEVIATIONS / 2, 0));
  const int last_rank = among_maxima(root + SAMPLE_DEVIATIONS / 2);
  const int first_spaced = own_row() < args.first_row_with_maxima ? fours : part.carried / (4 * SAMPLE_STRIDE);
  pdl_wait_and_trigger();
  const float4 most = strided_maxima<BY_MAXIMA>(reinterpret_cast<const float4*>(sample), fours, first_spaced);
  span.load(part.own, warp_index() * SPAN);
  const auto ruler = lay_bins(most);
  if (threadIdx.x < fours) {
    const float values[4] = {most.x, most.y, most.z, most.w};
#pragma unroll
    for (float value : values) atomicAdd(&shared().guess_bins[ruler.bin(value)], 1);
  }
  Range range = ruler.ordinals(find_bins(shared().guess_bins, max(first_rank, 1), last_rank, 1));
  if (first_rank == 0) range.high = INFINITE;
  range.inside *= SAMPLE_STRIDE;
  return range;
}

}  // namespace selection
