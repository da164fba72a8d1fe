// Finds the cut-off among the scores that the blocks have listed. Each block keeps its list, and shows the others only
// a histogram of it, and then the few scores of one bin.

#pragma once

#include "include/ptx/cluster.cuh"
#include "include/warps.cuh"
#include "selection/cutoff.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/shared.cuh"

namespace selection {

constexpr int LIST_BINS = LEAST_THREADS;
// A count of the whole row, times this, goes together with that of the blocks before the own.
constexpr int WHOLE_ROW = 1 << 16;

// How far a search got. The range holds the cut-off. If it is `listed`, so are its scores, and those above it are
// marked.
struct Progress {
  Range range;
  bool listed;
  int earlier = -1;  // once the range is down to one score: how many reach it in the blocks before the own

  DEVICE bool is_done(int topk) const { return earlier >= 0 && range.above + range.inside == topk; }
};

// Comes before a sweep that lists, and after a barrier.
DEVICE void prepare_lists() {
  if (threadIdx.x < LIST_BINS) shared().bins[threadIdx.x] = 0;
  if (threadIdx.x < FEW) shared().posted_few[threadIdx.x] = not_a_number();
  if (threadIdx.x == 0) shared().few_count = 0;
}

// Each warp holds them all, and ranks some. The first `earlier` of them lie in the blocks before the own.
DEVICE Progress rank_few(Scores few, int above, int earlier, int topk) {
  static_assert(FEW == 2 * 32);
  const int lane = lane_index();
  const float nan = not_a_number();
  const float one = lane < few.count ? few.values[lane] : nan,
              other = lane + 32 < few.count ? few.values[lane + 32] : nan;
#pragma unroll 1
  for (int i = warp_index(); i < few.count; i += blockDim.x / 32) {
    const float own = few.values[i];
    // A byte each: the better, the equal, the equal before this one, and those that reach it in the earlier blocks.
    const auto compare = [&](float value, int place) {
      return value > own    ? 1 + (place < earlier ? 1 << 24 : 0)
             : value == own ? (1 << 8) + (place < i ? 1 << 16 : 0) + (place < earlier ? 1 << 24 : 0)
                            : 0;
    };
    const int counts = warp_sum(compare(one, lane) + compare(other, lane + 32)), better = above + (counts & 255);
    if (lane == 0 && better + (counts >> 16 & 255) == topk - 1)
      shared().found = {to_ordinal(own), to_ordinal(own), better, counts >> 8 & 255},
      shared().earlier_few = counts >> 24;
  }
  __syncthreads();
  return {shared().found, true, shared().earlier_few};
}

// Gathers the blocks' posted scores, each of which has a place of its own.
DEVICE void gather_few(int blocks) {
  cluster_sync();
  if (threadIdx.x < 32 * blocks) {
    const float2 pair =
        reinterpret_cast<const float2*>(map_shared_rank(shared().posted_few, threadIdx.x / 32))[lane_index()];
    if (pair.x == pair.x) shared().few[2 * lane_index()] = pair.x;
    if (pair.y == pair.y) shared().few[2 * lane_index() + 1] = pair.y;
  }
}

// Narrows the range of a sweep to the score of rank `topk`, unless too many are close to that. If the range does not
// hold it, the search is back at its start.
DEVICE Progress find_in_lists(Range range, int blocks, int topk) {
  const auto holds_cutoff = [&] { return range.above < topk && range.above + range.inside >= topk; };
  __syncthreads();
  if (blocks == 1 && shared().tally.inside <= FEW) {
    range.above = shared().tally.above, range.inside = shared().tally.inside;
    return holds_cutoff() ? rank_few({shared().values, range.inside}, range.above, 0, topk) : Progress{};
  }
  const Ruler<LIST_BINS> ruler(range.low, range.high);
  visit_list([&](int, float value) { atomicAdd(&shared().bins[ruler.bin(value)], 1); });
  sync(blocks);

  const int own_bin = LIST_BINS - 1 - int(threadIdx.x);
  Tally each = lane_index() == 0 ? shared().tally : Tally{};
  uint32_t count = own_bin >= 0 ? shared().bins[own_bin] * WHOLE_ROW : 0;
  if (blocks > 1) {
    // No load has a condition, so that all are under way at once.
    const Tally theirs = *map_shared_rank(&shared().tally, lane_index() & (blocks - 1));
    int counts[MOST_BLOCKS];
    if (own_bin >= 0) {
#pragma unroll
      for (int other = 0; other < MOST_BLOCKS; ++other)
        counts[other] = *map_shared_rank(&shared().bins[own_bin], other & (blocks - 1));
      count = 0;
#pragma unroll
      for (int other = 0; other < MOST_BLOCKS; ++other)
        count += counts[other] * (other < blocks ? WHOLE_ROW + (other < blockIdx.y) : 0);
    }
    each = lane_index() < blocks ? theirs : Tally{};
  }
  range.above = warp_sum(each.above), range.inside = warp_sum(each.inside);
  const int earlier_above = warp_sum(lane_index() < blockIdx.y ? each.above : 0);
  if (!holds_cutoff()) return {};
  if (range.inside > LIST) return {range, false};
  const int before = prefix_in_block(count, shared().warp_sums).before, wanted = (topk - range.above) * WHOLE_ROW;
  if (before < wanted && before + int(count) >= wanted) shared().found = {own_bin, own_bin, before, int(count)};
  __syncthreads();

  const Range bin = shared().found;
  const int few_count = uint32_t(bin.inside) / WHOLE_ROW, earlier_few = uint32_t(bin.inside) % WHOLE_ROW;
  if (few_count > FEW) return {range, true};
  float* posted = blocks > 1 ? shared().posted_few + earlier_few : shared().few;
  visit_list([&](int, float value) {
    if (ruler.bin(value) == bin.low) posted[atomicAdd(&shared().few_count, 1)] = value;
  });
  if (blocks > 1) gather_few(blocks);
  __syncthreads();
  Progress progress =
      rank_few({shared().few, few_count}, range.above + uint32_t(bin.above) / WHOLE_ROW, earlier_few, topk);
  progress.earlier += earlier_above + uint32_t(bin.above) % WHOLE_ROW;
  return progress;
}

}  // namespace selection
