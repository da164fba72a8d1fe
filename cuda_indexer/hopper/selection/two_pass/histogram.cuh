// Finds the bin that holds a rank, in the sum of a cluster's histograms. A warp holds a histogram, best bins first.

#pragma once

#include "include/ptx/cluster.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/two_pass/shared.cuh"

namespace selection::two_pass {

constexpr int LANE_BINS = BINS / 32;
// A block sends counts of 16 bits, and no more than this, so that their sums fit too.
constexpr int MOST_SENT = 0xFFFF / MOST_BLOCKS;
static_assert(MOST_SENT > LIST && LANE_BINS == 8);
static_assert(2 * MOST_BLOCKS * sizeof(uint16_t[BINS]) <= sizeof(int[LEAST_COLUMNS]), "`received` fits the columns");

// A block may be a round ahead of another, so even and odd rounds have a place and a barrier each.
DEVICE int4* received(int round, int block) {
  return reinterpret_cast<int4*>(columns()) + 32 * (round % 2 * MOST_BLOCKS + block) + lane_index();
}

struct LaneBins {
  int counts[LANE_BINS];

  static DEVICE int first() { return BINS - LANE_BINS * (lane_index() + 1); }

  static DEVICE LaneBins of_block() {
    const int4* own = reinterpret_cast<const int4*>(shared().bins + first());
    const int4 low = own[0], high = own[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
  }

  // The sum of what the first blocks sent.
  static DEVICE LaneBins of_blocks(int round, int blocks) {
    uint32_t sums[4] = {};
#pragma unroll
    for (int block = 0; block < MOST_BLOCKS; ++block) {
      if (block >= blocks) continue;
      const int4 each = *received(round, block);
      sums[0] += each.x, sums[1] += each.y, sums[2] += each.z, sums[3] += each.w;
    }
    LaneBins bins;
#pragma unroll
    for (int i = 0; i < LANE_BINS; ++i) bins.counts[i] = sums[i / 2] >> 16 * (i % 2) & 0xFFFF;
    return bins;
  }

  DEVICE int4 packed() const {
    const auto pair = [&](int i) { return min(counts[i], MOST_SENT) + (min(counts[i + 1], MOST_SENT) << 16); };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  // Turns each count into how many scores reach its bin.
  DEVICE void accumulate() {
#pragma unroll
    for (int i = LANE_BINS - 2; i >= 0; --i) counts[i] += counts[i + 1];
    const int above = sum_through_lane(counts[0]) - counts[0];
#pragma unroll
    for (int& count : counts) count += above;
  }

  // Of accumulated counts, which reach the rank.
  DEVICE Found find(int rank) const {
    // A count short of the rank gives a negative difference. As an unsigned number, that exceeds all the others.
    uint32_t short_of = -rank, past = short_of, passed = 0;
#pragma unroll
    for (int count : counts) {
      const uint32_t excess = count - rank;
      short_of = max(short_of, excess), past = min(past, excess), passed += excess >> 31;
    }
    short_of = __reduce_max_sync(ALL_LANES, short_of), past = __reduce_min_sync(ALL_LANES, past);
    return {{int(rank + short_of), int(past - short_of)}, BINS - 1 - warp_sum(passed)};
  }

  // Warp 0 brings the whole row's bins, and warp 1 those of the blocks before the own.
  DEVICE void publish(int warp, int rank) {
    accumulate();
    if (warp == 0) {
      const Found found = find(rank);
      if (lane_index() == 0) shared().found = found;
    } else {
      int4* own = reinterpret_cast<int4*>(shared().earlier_reaching + first());
      own[0] = {counts[0], counts[1], counts[2], counts[3]}, own[1] = {counts[4], counts[5], counts[6], counts[7]};
    }
  }
};

// In the blocks before the own.
DEVICE Tally earlier_around(int bin) {
  if (blockIdx.y == 0) return {};
  const int above = bin < BINS - 1 ? shared().earlier_reaching[bin + 1] : 0;
  return {above, shared().earlier_reaching[bin] - above};
}

// The blocks send each other their histograms, which takes one trip, where a barrier and a load take three.
DEVICE Found find_bin(int rank, int blocks, uint32_t round) {
  __syncthreads();
  const int warp = warp_index();
  if (warp < blocks) {
    LaneBins bins = LaneBins::of_block();
    if (blocks > 1) {
      Mbarrier& barrier = shared().bins_received[round % 2];
      send_to_rank(warp, received(round, blockIdx.y), bins.packed(), barrier);
      if (threadIdx.x == 0) barrier.arrive_expect_tx(blocks * 2 * BINS);
      if (warp < 2) {
        wait_for_sent(barrier, round / 2 % 2);
        bins = LaneBins::of_blocks(round, warp ? blockIdx.y : blocks);
      }
    }
    if (warp < 2) bins.publish(warp, rank);
  }
  __syncthreads();
  return shared().found;
}

}  // namespace selection::two_pass
