// Lists and ranks the few scores that share the cut-off's bin.

#pragma once

#include "include/ptx/cluster.cuh"
#include "include/warps.cuh"
#include "selection/scores.cuh"
#include "selection/two_pass/marks.cuh"
#include "selection/two_pass/shared.cuh"

namespace selection::two_pass {

// Among equal scores, the lower column gets the higher key.
DEVICE int64_t key_of(float score, int column) {
  return int64_t(uint64_t(to_ordinal(score)) << 32 | ~uint32_t(column));
}

// Gives every block the lane's scores whose bits are set. The own come after `earlier` of them.
DEVICE void list_few(const Part& part, int span, uint32_t bits, int earlier) {
#pragma unroll 1
  for (; bits; bits &= bits - 1) {
    const uint32_t value = __ffs(bits) - 1, column = Span::lane_start(span * SPAN) + value / 4 * 32 + value % 4;
    const int64_t key = key_of(part.row.values[column], column);
    int64_t* place = shared().few + earlier + atomicAdd(&shared().few_count, 1);
    if (part.blocks == 1) *place = key;
#pragma unroll 1
    for (int rank = part.blocks > 1 ? part.blocks : 0; rank--;) send_to_rank(rank, place, key, shared().few_received);
  }
  __syncwarp();
}

// Marks the `wanted` best of the few, or counts those in the blocks before. Four lanes rank each.
DEVICE void mark_few(const Part& part, int topk, int count, int wanted) {
  constexpr int LANES = 4, AT_ONCE = 8;
#pragma unroll 1
  for (int first = 32 / LANES * warp_index(); first < count; first += blockDim.x / LANES) {
    if (part.blocks > 1) wait_for_sent(shared().few_received);
    const int own = first + lane_index() / LANES;
    const int64_t key = shared().few[own];
    int better = 0;
#pragma unroll 1
    for (int other = lane_index() % LANES; other < count; other += LANES * AT_ONCE)
#pragma unroll
      for (int i = 0; i < LANES * AT_ONCE; i += LANES) better += (i < count - other) & (shared().few[other + i] > key);
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2) better += __shfl_xor_sync(ALL_LANES, better, distance);
    if (own < count && lane_index() % LANES == 0 && better < wanted) mark_column(part, topk, ~int(key));
    __syncwarp();
  }
}

}  // namespace selection::two_pass
