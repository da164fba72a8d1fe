// What the steps of two_pass.cuh share.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/numbers.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/scores.cuh"

namespace selection::two_pass {

constexpr int BINS = 256, SAMPLE_BINS = 32;
constexpr int FEW = 256;  // scores that are ranked by comparing each with each
// A code is a float whose last bits are a bin. Its other bits drop out of the bin's address.
constexpr float FIRST_CODE = 2, CODE_STEP = 0x1p-22f;

// Bins of equal width, of which the outer two take all that lies beyond. Whatever its ends, a higher score never gets a
// lower bin, and NaN gets the first.
struct alignas(8) Ruler {
  float scale, shift;

  static DEVICE Ruler between(float low, float high) {
    const float scale = fmaxf(reciprocal(high - low), 0);
    return {scale, -low * scale};
  }

  template <int COUNT> DEVICE float code(float score) const {
    return fmaf(__saturatef(fmaf(score, scale, shift)), (COUNT - 1) * CODE_STEP, FIRST_CODE);
  }
};

DEVICE void count_code(int* bins, float code) {
  atomicAdd(reinterpret_cast<int*>(reinterpret_cast<uint8_t*>(bins) + 4 * uint32_t(__float_as_int(code))), 1);
}

// The bin that holds a rank.
struct alignas(16) Found {
  Tally row;
  int bin;
};

// The output's columns follow it, and then a bitmap.
struct alignas(16) Shared {
  int bins[BINS + 4];  // what a radix round leaves out is counted past the end, which spares a branch
  int sample_bins[SAMPLE_BINS];
  int earlier_reaching[BINS + 4];  // how many scores of the blocks before the own reach each bin
  int64_t few[FEW];
  int span_counts[MOST_SPANS];  // of marks
  int warp_lows[32], warp_highs[32], warp_sums[32];
  Found found;
  Ruler ruler;
  Mbarrier bins_received[2], few_received;
  int few_count, earlier_marks;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE int* columns() { return reinterpret_cast<int*>(&shared() + 1); }
DEVICE uint32_t* bitmap(int topk) { return reinterpret_cast<uint32_t*>(columns() + max(topk, LEAST_COLUMNS)); }

// A block's part of a row, in spans, and its warp's part of that.
struct Part {
  Scores row;
  int blocks, first_span, stop_span;
  int first_own, stop_own;

  DEVICE Part(const Arguments& args, int count) : row{opaque(args.scores + own_row() * args.score_stride), count} {
    const int warps = blockDim.x / 32, first_warp = blockIdx.y * warps, warp = first_warp + warp_index();
    blocks = count > LONGEST_LONE_ROW ? gridDim.y : 1;
    const float each = ceil_div(count, SPAN) * reciprocal(blocks * warps);
    const auto start = [&](int warp) { return int(fmaf(warp, each, 0.5f)); };
    first_span = start(first_warp), stop_span = start(first_warp + warps);
    first_own = start(warp), stop_own = start(warp + 1);
  }

  DEVICE void blank_stale_scores(Span& span, int index) const {
    if ((index + 1) * SPAN > row.count && row.count % 4) span.blank_stale_scores(row, index * SPAN);
  }
};

template <int COUNT> DEVICE void clear(int (&bins)[COUNT]) {
  static_assert(COUNT <= 4 * LEAST_TWO_PASS_THREADS);
  if (4 * threadIdx.x < COUNT) reinterpret_cast<int4*>(bins)[threadIdx.x] = {};
}

}  // namespace selection::two_pass
