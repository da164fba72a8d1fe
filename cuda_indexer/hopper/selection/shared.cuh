// What the steps of selection share. selection.cu tells how they fit together.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/cluster.cuh"
#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py

namespace selection {

constexpr int BIN_BITS = 11, BINS = 1 << BIN_BITS, LIST_BINS = LEAST_THREADS;
constexpr int FEW = 64;          // scores that are ranked by comparing each with each
constexpr int STALE_SCORES = 3;  // that may be read past a row's end
constexpr int INFINITE = 0x7F800000, NOT_A_NUMBER = 0x7FC00000;

DEVICE float not_a_number() { return __int_as_float(NOT_A_NUMBER); }

// Scores that start on 16 bytes, and may be read up to the next 16.
struct Scores {
  const float* values;
  int count;
};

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

struct alignas(8) Tally {
  int above, inside;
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

// Consecutive floats get consecutive integers, and both zeros get 0. NaN lies beyond the infinities.
DEVICE int to_ordinal(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? 0x80000000u - bits : bits;
}

DEVICE float from_ordinal(int ordinal) { return __int_as_float(ordinal < 0 ? -ordinal | 0x80000000 : ordinal); }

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

// SPAN scores in a warp's registers. Eight lanes hold eight lines of 32, each lane four scores of each line.
struct Span {
  float values[32];

  static DEVICE int lane_start(int first) { return first + lane_index() / 8 * 256 + lane_index() % 8 * 4; }

  // Stale scores follow the last, and then NaN.
  DEVICE void load(Scores scores, int first) {
    const float4* source = reinterpret_cast<const float4*>(opaque(scores.values + lane_start(first)));
    const auto load_lines = [&](bool whole) {
#pragma unroll
      for (int line = 0; line < 8; ++line) {
        const float nan = not_a_number();
        float4 four = {nan, nan, nan, nan};
        if (whole || 32 * line < scores.count - lane_start(first)) four = source[8 * line];
        values[4 * line] = four.x, values[4 * line + 1] = four.y;
        values[4 * line + 2] = four.z, values[4 * line + 3] = four.w;
      }
    };
    if (first + SPAN <= scores.count) load_lines(true);
    else load_lines(false);
  }

  // As `load`, with NaN in the groups whose maxima lie below `low`. Lane i brings the two of line i.
  DEVICE void load_reaching(Scores scores, int first, float2 maxima, float low) {
    const uint32_t even = __ballot_sync(ALL_LANES, maxima.x >= low), odd = __ballot_sync(ALL_LANES, maxima.y >= low);
    const uint32_t wanted = (lane_index() & 4 ? odd : even) >> (lane_index() & 24);
    const float4* source = reinterpret_cast<const float4*>(opaque(scores.values + lane_start(first)));
#pragma unroll
    for (int line = 0; line < 8; ++line) {
      const float nan = not_a_number();
      float4 four = {nan, nan, nan, nan};
      if (wanted >> line & 1) four = source[8 * line];
      values[4 * line] = four.x, values[4 * line + 1] = four.y;
      values[4 * line + 2] = four.z, values[4 * line + 3] = four.w;
    }
  }

  DEVICE void blank_stale_scores(Scores scores, int first) {
    const int left = scores.count - lane_start(first);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      if (i % 4 && i / 4 * 32 + i % 4 >= left) values[i] = not_a_number();
  }

  // Lane i receives a bit for each score of line i.
  template <class Test> DEVICE uint32_t flags(Test test) const {
    // They are summed into the mantissas of 2^23, since the integer unit is half as fast, and busy comparing.
    float halves[2] = {1 << 23, 1 << 23};
#pragma unroll
    for (int i = 0; i < 32; ++i) halves[i / 16] = fmaf(float(test(values[i])), float(1 << i % 16), halves[i / 16]);
    uint32_t word = __float_as_int(halves[0]) & 0xFFFF | __float_as_int(halves[1]) << 16;
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      const uint32_t lower = 0xFFFFFFFF / ((1 << 4 * distance) + 1), other = __shfl_xor_sync(ALL_LANES, word, distance);
      const bool upper = lane_index() & distance;
      const uint32_t kept = upper ? ~lower : lower;
      word = word & kept | __funnelshift_r(other, other, upper ? 4 * distance : 32 - 4 * distance) & ~kept;
    }
    return word;
  }
};
static_assert(SPAN == 32 * 32);

DEVICE int held_scores() { return blockDim.x / 32 * SPAN; }  // in a block's registers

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

DEVICE int64_t own_row() { return gridDim.x - 1 - blockIdx.x; }  // a prefill's longest rows first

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
