// Finds the cut-off among the scores that the blocks have listed. Each block keeps its list, and sends the others only
// a histogram of it, and then the few scores of one bin. Sending takes one trip, where a barrier and a load take three.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/cluster.cuh"
#include "include/warps.cuh"
#include "selection/cutoff.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/shared.cuh"

namespace selection {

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

// Begins a barrier of the cluster, which must end before anything is sent.
DEVICE void prepare_exchanges() {
  if (threadIdx.x == 0) shared().bins_received.init(1), shared().few_received.init(1), fence_mbarrier_init();
  __syncwarp();
  cluster_arrive();
}

// A barrier must come between this and a sweep that lists. The NaN is for `rank_few`, which may read either array.
DEVICE void prepare_lists() {
  if (threadIdx.x < LIST_BINS) shared().list_bins[threadIdx.x] = 0;
  if (threadIdx.x < FEW) shared().few[threadIdx.x] = shared().values[threadIdx.x] = not_a_number();
  if (threadIdx.x == 0) shared().tally = {}, shared().few_count = 0;
}

// Each warp ranks them all, which spares a barrier. NaN fills them up to FEW, and the first `earlier` lie in the blocks
// before the own.
DEVICE Progress rank_few(Scores few, int above, int earlier, int topk) {
  static_assert(FEW == 2 * 32);
  const float2 pair = reinterpret_cast<const float2*>(few.values)[lane_index()];
  const float own[2] = {pair.x, pair.y};
  float places_left[2] = {float(topk - above), float(topk - above)};
#pragma unroll 1
  for (int first = 0; first < few.count; first += 4) {
    const float4 four = *reinterpret_cast<const float4*>(few.values + first);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      places_left[i] -=
          (float(four.x > own[i]) + float(four.y > own[i])) + (float(four.z > own[i]) + float(four.w > own[i]));
  }
  float least = from_ordinal(INFINITE);
#pragma unroll
  for (int i = 0; i < 2; ++i)
    if (places_left[i] > 0) least = fminf(least, own[i]);
  const int ordinal = __reduce_min_sync(ALL_LANES, to_ordinal(least));
  const float cutoff = from_ordinal(ordinal);
  int counts = 0;  // a byte each: the better, those that reach the cut-off, and those that do in the earlier blocks
#pragma unroll
  for (int i = 0; i < 2; ++i)
    counts += (own[i] > cutoff) + (own[i] >= cutoff) * (2 * lane_index() + i < earlier ? 0x10100 : 0x100);
  counts = warp_sum(counts);
  const int better = counts & 255;
  return {{ordinal, ordinal, above + better, (counts >> 8 & 255) - better}, true, counts >> 16};
}

// What a thread learns of the blocks' lists.
struct Counts {
  Tally row;
  int earlier_above;  // in the blocks before the own
  uint32_t bin;       // the thread's own, with WHOLE_ROW
};

DEVICE int own_list_bin() { return LIST_BINS - 1 - int(threadIdx.x); }

// Warp i sends block i the histogram and the tally.
DEVICE Counts exchange_counts(int blocks) {
  const int target = warp_index(), lane = lane_index();
  Mbarrier& received = shared().bins_received;
  if (target < blocks) {
    const int weight = WHOLE_ROW + (blockIdx.y < target);
#pragma unroll
    for (int first = 0; first < LIST_BINS; first += 4 * 32) {
      const int4 four = reinterpret_cast<const int4*>(shared().list_bins + first)[lane];
      const int4 weighted = {four.x * weight, four.y * weight, four.z * weight, four.w * weight};
      send_to_rank(target, shared().received_bins[blockIdx.y] + first + 4 * lane, weighted, received);
    }
    Tally& tally = shared().received_tallies[blockIdx.y];
    if (lane < 2)
      send_to_rank(target, lane ? &tally.inside : &tally.above, lane ? shared().tally.inside : shared().tally.above,
                   received);
  }
  if (threadIdx.x == 0) received.arrive_expect_tx(blocks * (sizeof(int[LIST_BINS]) + sizeof(Tally)));
  wait_for_sent(received);
  uint32_t bin = 0;
#pragma unroll
  for (int rank = 0; rank < MOST_BLOCKS; ++rank)
    if (rank < blocks && own_list_bin() >= 0) bin += shared().received_bins[rank][own_list_bin()];
  const Tally each = lane < blocks ? shared().received_tallies[lane] : Tally{};
  const Prefix above = prefix_at(each.above, blockIdx.y);
  return {{above.total, warp_sum(each.inside)}, above.before, bin};
}

DEVICE Counts count_lists(const Ruler<LIST_BINS>& ruler, int blocks) {
  int* bins = shared().list_bins;
  visit_list([&](int, float value) { atomicAdd(&bins[value == value ? ruler.bin(value) : LIST_BINS], 1); });
  __syncthreads();
  if (blocks > 1) return exchange_counts(blocks);
  return {shared().tally, 0, own_list_bin() >= 0 ? uint32_t(bins[own_list_bin()]) * WHOLE_ROW : 0};
}

// Gathers the row's `count` scores of one bin into every block's `few`. The own come after `earlier` of them.
DEVICE void gather_few(const Ruler<LIST_BINS>& ruler, int bin, int count, int earlier, int blocks) {
  if (blocks > 1 && threadIdx.x == 0) shared().few_received.arrive_expect_tx(4 * count);
  visit_list_by_fours([&](int first, const float (&scores)[4]) {
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) found |= (ruler.bin(scores[i]) == bin & scores[i] == scores[i]) << i;
#pragma unroll 1
    for (; found; found &= found - 1) {
      const float score = shared().values[first + __ffs(found) - 1];
      float* place = shared().few + earlier + atomicAdd(&shared().few_count, 1);
      if (blocks == 1) *place = score;
#pragma unroll
      for (int rank = 0; rank < MOST_BLOCKS; ++rank)
        if (blocks > 1 && rank < blocks) send_to_rank(rank, place, __float_as_int(score), shared().few_received);
    }
  });
  if (blocks > 1) wait_for_sent(shared().few_received);
  else __syncthreads();
}

// Narrows the range of a sweep to the score of rank `topk`, unless too many are close to that. If the range does not
// hold it, the search is back at its start.
DEVICE Progress find_in_lists(Range range, int blocks, int topk) {
  const auto holds_cutoff = [&] { return range.above < topk && range.above + range.inside >= topk; };
  __syncthreads();
  range.above = shared().tally.above, range.inside = shared().tally.inside;
  if (blocks == 1 && range.inside <= FEW)
    return holds_cutoff() ? rank_few({shared().values, range.inside}, range.above, 0, topk) : Progress{};

  const Ruler<LIST_BINS> ruler(range.low, range.high);
  const Counts counts = count_lists(ruler, blocks);
  range.above = counts.row.above, range.inside = counts.row.inside;
  const int before = prefix_in_block(counts.bin, shared().warp_sums).before;
  if (!holds_cutoff()) return {};
  if (range.inside > LIST) return {range, false};
  const int wanted = (topk - range.above) * WHOLE_ROW;
  if (before < wanted && before + int(counts.bin) >= wanted)
    shared().found = {own_list_bin(), own_list_bin(), before, int(counts.bin)};
  __syncthreads();

  const Range bin = shared().found;
  const int few_count = uint32_t(bin.inside) / WHOLE_ROW, earlier_few = uint32_t(bin.inside) % WHOLE_ROW;
  if (few_count > FEW) return {range, true};
  gather_few(ruler, bin.low, few_count, earlier_few, blocks);
  Progress progress =
      rank_few({shared().few, few_count}, range.above + uint32_t(bin.above) / WHOLE_ROW, earlier_few, topk);
  progress.earlier += counts.earlier_above + uint32_t(bin.above) % WHOLE_ROW;
  return progress;
}

}  // namespace selection
