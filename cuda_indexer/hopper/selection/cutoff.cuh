// Closes in on a row's cut-off with histograms.
//
// Bins of equal width, laid over the scores' own range, nearly always do it in one step. Bins of ordinals take up to
// three, whatever the scores are.

#pragma once

#include "include/ptx/cluster.cuh"
#include "include/warps.cuh"
#include "selection/shared.cuh"

namespace selection {

constexpr int THREAD_BINS = BINS / LEAST_THREADS;

DEVICE void clear_bins(int* bins) {
  if (threadIdx.x >= BINS / THREAD_BINS) return;
  int4* own = reinterpret_cast<int4*>(bins) + threadIdx.x;
  own[0] = own[BINS / 8] = {};
}

DEVICE void add_bins(int (&counts)[THREAD_BINS], const int* bins) {
#pragma unroll
  for (int i = 0; i < THREAD_BINS; i += 4) {
    const int4 four = *reinterpret_cast<const int4*>(bins + i);
    counts[i] += four.x, counts[i + 1] += four.y, counts[i + 2] += four.z, counts[i + 3] += four.w;
  }
}

DEVICE int sum_of_bins(const int* bins) {
  int counts[THREAD_BINS] = {}, sum = 0;
  add_bins(counts, bins);
#pragma unroll
  for (int count : counts) sum += count;
  return sum;
}

// The bins of two ranks, counted from 1 at the best, in the sum of the blocks' histograms.
DEVICE Range find_bins(const int* bins, int first_rank, int last_rank, int blocks) {
  __syncthreads();
  const int lowest = BINS - THREAD_BINS * int(threadIdx.x + 1);
  int own = lowest >= 0 ? sum_of_bins(bins + lowest) : 0;
  if (blocks > 1) {
    // Other blocks' memory is slow, so only the threads that hold a rank will read their bins.
    int& posted = shared().posted_sums[threadIdx.x % LEAST_THREADS];
    if (lowest >= 0) posted = own;
    cluster_sync();
#pragma unroll
    for (int other = 1; other < MOST_BLOCKS; ++other)
      own += other < blocks && lowest >= 0 ? *map_shared_rank(&posted, blockIdx.y ^ other) : 0;
  }
  const Prefix prefix = prefix_in_block(own, shared().warp_sums);
  const int first = min(first_rank, prefix.total), last = min(last_rank, prefix.total);
  Range& found = shared().found;  // until it is read, `inside` includes `above`
  if (prefix.before < last && prefix.before + own >= first) {
    // A count short of a rank gives a negative difference. As an unsigned number, that exceeds all the others.
    int to_first = prefix.before - first, to_last = prefix.before - last, high = lowest + THREAD_BINS - 1, low = high;
    uint32_t short_of_first = to_first, past_last = to_last + own;
    int counts[THREAD_BINS] = {};  // read again, since the registers are full of scores
    add_bins(counts, bins + lowest);
#pragma unroll
    for (int other = 1; other < MOST_BLOCKS; ++other)
      if (other < blocks && own) add_bins(counts, map_shared_rank(bins + lowest, blockIdx.y ^ other));
#pragma unroll
    for (int i = THREAD_BINS - 1; i > 0; --i) {
      to_first += counts[i], high += to_first >> 31, short_of_first = max(short_of_first, uint32_t(to_first));
      to_last += counts[i], low += to_last >> 31, past_last = min(past_last, uint32_t(to_last));
    }
    if (prefix.before < first) found.high = high, found.above = first + short_of_first;
    if (prefix.before + own >= last) found.low = low, found.inside = last + past_last;
  }
  sync(blocks);
  return prefix.total ? Range{found.low, found.high, found.above, found.inside - found.above} : Range{0, 0, 0, 0};
}

// Counts the scores of a range into bins of ordinals, and notes how near they come to its ends.
struct OrdinalCounter {
  int low;
  uint32_t width;
  int shift;
  Gaps gaps = {width, width};

  DEVICE void operator()(float value) {
    const uint32_t offset = uint32_t(to_ordinal(value)) - low;
    atomicAdd(&shared().bins[offset <= width ? offset >> shift : BINS], 1);
    gaps = {min(gaps.low, offset), min(gaps.high, width - offset)};
  }
};

DEVICE Gaps least_in_warp(Gaps gaps) {
  return {__reduce_min_sync(ALL_LANES, gaps.low), __reduce_min_sync(ALL_LANES, gaps.high)};
}

// Narrows `range` around rank `topk`, among the scores that the blocks' `count_scores` hand to a counter. It stops once
// `enough` or fewer are inside, or all of those win, or all are equal.
template <class CountScores>
DEVICE Range narrow(Range range, int blocks, int topk, int enough, CountScores count_scores) {
  for (int level = 0;; ++level) {
    const uint32_t width = uint32_t(range.high) - range.low;
    const int shift = max(32 - __clz(width) - BIN_BITS, 0);
    Gaps& posted = shared().gaps[level % 2];  // another block may still read the last level's
    if (threadIdx.x == 0) posted = {width, width};
    clear_bins(shared().bins);
    __syncthreads();
    OrdinalCounter counter = {range.low, width, shift};
    count_scores(counter);
    Gaps gaps = least_in_warp(counter.gaps);
    if (lane_index() == 0) atomicMin(&posted.low, gaps.low), atomicMin(&posted.high, gaps.high);
    const Range bin = find_bins(shared().bins, topk - range.above, topk - range.above, blocks);
    if (bin.inside == 0) return {range.low, range.high, range.above, 0};

    gaps = least_in_warp(blocks > 1 ? *map_shared_rank(&posted, lane_index() & (blocks - 1)) : posted);
    const uint32_t start = uint32_t(bin.low) << shift, last = start + ((1u << shift) - 1);
    range = {int(range.low + max(start, gaps.low)), int(range.low + min(last, width - gaps.high)),
             range.above + bin.above, bin.inside};
    if (range.inside <= enough || range.above + range.inside <= topk || range.low == range.high) return range;
  }
}

// COUNT bins of equal width. Whatever its ends, a higher score never gets a lower bin, and NaN gets the first.
template <int COUNT> struct Ruler {
  static constexpr int LAST_BYTE = 4 * COUNT - 1;  // it measures in bytes of the bins, which spares a shift
  float origin, length, reciprocal;

  DEVICE Ruler(int low, int high)
      : origin(from_ordinal(low)), length(from_ordinal(high) - origin), reciprocal(__fdividef(1, length)) {}

  DEVICE int bin(float value) const {
    // From 2^23 on, a float's last bit counts ones.
    return (__float_as_int(fmaf(__saturatef((value - origin) * reciprocal), LAST_BYTE, 1 << 23)) & LAST_BYTE) / 4;
  }

  // The ordinals that some bins hold, with a little to spare for rounding.
  DEVICE Range ordinals(Range bins) const {
    const auto edge = [&](float byte) { return fmaf(byte * (1.0f / LAST_BYTE), length, origin); };
    const float low = edge(4 * bins.low - 0.55f), high = edge(4 * bins.high + 3.55f);
    const bool ordered = low <= high;
    return {ordered && bins.low > 0 ? to_ordinal(low) : -INFINITE,
            ordered && bins.high < COUNT - 1 ? to_ordinal(high) : INFINITE, bins.above, bins.inside};
  }
};

// Clears the guess's bins, and lays them over the range of four scores from each thread, but for NaN.
DEVICE Ruler<BINS> lay_bins(float4 scores) {
  clear_bins(shared().guess_bins);
  const float least = fminf(fminf(fminf(scores.x, scores.y), fminf(scores.z, scores.w)), from_ordinal(INFINITE));
  const float most = fmaxf(greatest(scores), from_ordinal(-INFINITE));
  const int low = __reduce_min_sync(ALL_LANES, to_ordinal(least)),
            high = __reduce_max_sync(ALL_LANES, to_ordinal(most));
  if (lane_index() == 0) shared().warp_lows[threadIdx.x / 32] = low, shared().warp_highs[threadIdx.x / 32] = high;
  __syncthreads();
  const int warp = lane_index() & (blockDim.x / 32 - 1);
  return {__reduce_min_sync(ALL_LANES, shared().warp_lows[warp]),
          __reduce_max_sync(ALL_LANES, shared().warp_highs[warp])};
}

}  // namespace selection
