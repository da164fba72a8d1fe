// Cuts a launch's rows into bands, and costs them.

#pragma once

#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "scoring/general/ring.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"

namespace scoring::general {

constexpr int LOAD_COST = SLICES == 1 ? 3 : 2;  // reading a block of keys takes as long as scoring this many tiles

// Adjacent rows of one request, within a group, of which the last sees the most keys.
struct Band {
  int first_row, request, end, cost;
};

DEVICE int block_cost(int rows) { return max(ceil_div(rows, TILE_TOKENS), LOAD_COST); }

// Gives each lane the band that ends at its row of these 32; where none does, the cost is 0.
DEVICE Band bands_ending_in(const Arguments& args, int first_row, int& open_row) {
  const int row = first_row + lane_index(), end = scored_keys(args, row), next_end = scored_keys(args, row + 1);
  const int request = args.request_ids[min(row, args.rows - 1)];
  const int next_request = args.request_ids[min(row + 1, args.rows - 1)];
  const bool ends = request != next_request || end == 0 || next_end < end || (row + 1) % GROUP_ROWS == 0;
  const uint32_t endings = __ballot_sync(ALL_LANES, ends), earlier = endings & ((1u << lane_index()) - 1);
  const int start = earlier ? first_row + 32 - __clz(earlier) : open_row;
  if (endings) open_row = first_row + 32 - __clz(endings);
  return {start, request, end, ends ? ceil_div(end, BLOCK_KEYS) * block_cost(row + 1 - start) : 0};
}

// The cost of a group that is one band, or has nothing to score, as most are in a prefill. Otherwise -1.
DEVICE int plain_cost(const Arguments& args, int first_row) {
  if (first_row + GROUP_ROWS > args.rows) return -1;
  const int first = first_row + 4 * lane_index(), request = args.request_ids[first_row];
  const int least = args.visible[first_row], most = args.visible[first_row + GROUP_ROWS - 1];
  bool rises = true;
#pragma unroll
  for (int i = 0, row = first; i < 4; ++i, ++row)
    rises &= args.request_ids[row] == request & args.visible[row] >= args.visible[max(row - 1, first_row)];
  const int end = scored_of(args, most);
  if (__ballot_sync(ALL_LANES, !rises) || (end && !scored_of(args, least))) return -1;
  return ceil_div(end, BLOCK_KEYS) * block_cost(GROUP_ROWS);
}

// Every block costs the whole launch, so that each can take an equal share of it with no queue between them.
DEVICE void cost_groups(const Arguments& args) {
#pragma unroll 1
  for (int row = 16 * threadIdx.x; row < args.rows; row += 16 * GENERAL_THREADS)
    prefetch_l2(args.visible + row), prefetch_l2(args.request_ids + row);
#pragma unroll 1
  for (int group = warp_index(); group * GROUP_ROWS < args.rows; group += GENERAL_THREADS / 32) {
    int cost = plain_cost(args, group * GROUP_ROWS);
    if (lane_index() == 0) shared().one_band[group] = cost >= 0;
    if (cost < 0) {
      int open_row = group * GROUP_ROWS;
      cost = 0;
#pragma unroll
      for (int row = 0; row < GROUP_ROWS; row += 32)
        cost += bands_ending_in(args, group * GROUP_ROWS + row, open_row).cost;
      cost = warp_sum(cost);
    }
    if (lane_index() == 0) shared().group_costs[group] = cost;
  }
}

}  // namespace scoring::general
