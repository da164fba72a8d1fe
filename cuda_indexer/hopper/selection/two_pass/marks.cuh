// A bitmap of a block's selected scores, with a count for each span, and how it is written out.

#pragma once

#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/results.cuh"
#include "selection/two_pass/shared.cuh"

namespace selection::two_pass {

// Lane i brings the marks of line i.
DEVICE void mark_span(const Part& part, int topk, int span, uint32_t word) {
  bitmap(topk)[32 * (span - part.first_span) + lane_index()] = word;
  const int count = warp_sum(__popc(word));
  if (lane_index() == 0) shared().span_counts[span - part.first_span] = count;
}

// After `mark_span` and a barrier. A column of the blocks before the own is only counted.
DEVICE void mark_column(const Part& part, int topk, int column) {
  if (column < part.first_span * SPAN) {
    atomicAdd(&shared().earlier_marks, 1);
  } else if (column < part.stop_span * SPAN) {
    const uint32_t own = column - part.first_span * SPAN;
    atomicOr(&bitmap(topk)[own / 32], 1u << own % 32), atomicAdd(&shared().span_counts[own / SPAN], 1);
  }
}

// Lists the columns of a word's bits from `next` on.
DEVICE void list_word(uint32_t word, int first, int* next) {
#pragma unroll 1
  for (; word; next += 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i, word &= word - 1) store_shared_if(word, next + i, first + 31 - __clz(word ^ word - 1));
  }
  __syncwarp();
}

// Writes the marked positions, which follow `earlier` of the blocks before.
DEVICE void write_marked(const Arguments& args, const Part& part, int earlier) {
  int before = 0, count = 0;
#pragma unroll 1
  for (int span = part.first_span + lane_index(); span < part.stop_span; span += 32) {
    const int marks = shared().span_counts[span - part.first_span];
    before += span < part.first_own ? marks : 0, count += marks;
  }
  before = warp_sum(before), count = warp_sum(count);
#pragma unroll 1
  for (int span = part.first_own; span < part.stop_own; ++span) {
    const uint32_t word = bitmap(args.topk)[32 * (span - part.first_span) + lane_index()];
    list_word(word, span * SPAN + 32 * lane_index(),
              columns() + before + sum_through_lane(__popc(word)) - __popc(word));
    before += shared().span_counts[span - part.first_span];
  }
  __syncthreads();
  write_positions(args, earlier, earlier + count, [](int i) { return columns()[i]; });
}

}  // namespace selection::two_pass
