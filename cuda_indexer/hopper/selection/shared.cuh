// What the steps of selection share. selection.cu tells how they fit together.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/cluster.cuh"
#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/scores.cuh"

namespace selection {

constexpr int BIN_BITS = 11, BINS = 1 << BIN_BITS, LIST_BINS = LEAST_THREADS;
constexpr int FEW = 64;          // scores that are ranked by comparing each with each
constexpr int STALE_SCORES = 3;  // that may be read past a row's end

// For each group of SAMPLE_STRIDE scores, a number that none of them exceeds. Four of them follow each four of the
// sample.
struct Maxima {
  const float* values;
  int first_known;  // of the scores; earlier ones have no maxima

  // A row's scores may be read to the end of their last line.
  DEVICE float2 of_line(Scores scores, int line) const {
    static_assert(2 * SAMPLE_STRIDE == 32);
    const float bound = __int_as_float(line < scores.count ? INFINITE : NOT_A_NUMBER);
    if (line < first_known || line >= scores.count) return {bound, bound};
    return *reinterpret_cast<const float2*>(values + uint32_t(line) / 64 * 8 + 4 + uint32_t(line) / SAMPLE_STRIDE % 4);
  }
};

// The ordinals, or the bins, from `low` to `high`, with how many scores lie above and inside them.
struct alignas(16) Range {
  int low = -INFINITE, high = INFINITE, above = 0, inside = 0;
};

// How far the scores in a range stay from its ends.
struct alignas(8) Gaps {
  uint32_t low, high;
};

// A bitmap follows it. `bins` and `list_bins` count what is out of range past their ends, which spares a branch.
struct alignas(16) Shared {
  union {
    int received_bins[MOST_BLOCKS][LIST_BINS];  // which may arrive while this block still guesses
    int bins[BINS + 4];                         // once a guess has failed
  };
  float values[LIST];
  union {
    int guess_bins[BINS];  // until the sweep
    int columns[LIST];
  };
  union {
    int list_bins[LIST_BINS + 4];
    int posted_sums[LEAST_THREADS];  // of each thread's `bins`
  };
  float few[FEW];
  int warp_sums[32], warp_lows[32], warp_highs[32];
  Range found;
  Gaps gaps[2];
  Tally tally, received_tallies[MOST_BLOCKS];
  Mbarrier bins_received, few_received;
  int few_count, tied, kept;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE uint32_t* bitmap() { return reinterpret_cast<uint32_t*>(&shared() + 1); }

DEVICE void sync(int blocks) {
  if (blocks > 1) cluster_sync();
  else __syncthreads();
}

DEVICE Prefix prefix_in_cluster(int& mailbox, int value, int blocks) {
  if (blocks == 1) return {0, value};
  if (threadIdx.x == 0) mailbox = value;
  cluster_sync();
  return prefix_at(lane_index() < blocks ? *map_shared_rank(&mailbox, lane_index()) : 0, blockIdx.y);
}

// The block calls `use(first, scores)` for each four that it listed. NaN fills up the last.
template <class Use> DEVICE void visit_list_by_fours(Use use) {
  const int count = min(shared().tally.inside, LIST);
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < count; first += 4 * blockDim.x) {
    const float4 four = *reinterpret_cast<const float4*>(shared().values + first);
    float scores[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 1; i < 4; ++i)
      if (i >= count - first) scores[i] = not_a_number();
    use(first, scores);
  }
  __syncwarp();  // or a cluster's barrier takes its slow way
}

// The block calls `use(i, score)` for the scores that it listed, and for some NaN.
template <class Use> DEVICE void visit_list(Use use) {
  visit_list_by_fours([&](int first, const float (&scores)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) use(first + i, scores[i]);
  });
}

// The block calls `use(score)` for all the scores, and for some NaN.
template <class Use> DEVICE void visit_spans(Scores scores, Use& use) {
#pragma unroll 1
  for (int first = warp_index() * SPAN; first < scores.count; first += held_scores()) {
    Span span;
    span.load(scores, first);
    if (first + SPAN > scores.count) span.blank_stale_scores(scores, first);
#pragma unroll
    for (float value : span.values) use(value);
  }
}

// A block's part of a row. The best of the earlier windows stand first, as the lower positions that they are.
struct Part {
  Scores row, own;
  int carried, blocks, start;
  bool in_last_window;

  DEVICE Part(const Arguments& args, int seen) {
    carried = args.first_key ? args.depth : 0;
    row = {args.scores + own_row() * args.score_stride - carried, carried + min(seen, args.stop_key) - args.first_key};
    blocks = row.count > held_scores() ? gridDim.y : 1;
    const int length = over_power_of_two(ceil_div(row.count, SPAN) + blocks - 1, blocks) * SPAN;
    start = blockIdx.y * length;
    own = {row.values + start, max(min(row.count - start, length), 0)};
    in_last_window = seen <= args.stop_key;
  }
};

}  // namespace selection
