// A bitmap of a block's selected scores: sweeps set its bits, and it is read out in order.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/thread.cuh"
#include "include/warps.cuh"
#include "selection/cutoff.cuh"
#include "selection/shared.cuh"

namespace selection {

// What a sweep does with the scores inside its range: lists them, or counts each span's into `span_ties()`.
enum class Inside { LISTED, COUNTED };

DEVICE int* span_ties() { return shared().bins; }

// The bits of a line that stand for scores.
DEVICE uint32_t real_bits(Scores scores, int line) {
  return __funnelshift_lc(ALL_LANES, 0, max(scores.count - line, 0));
}

// The warp calls `use(slot, place)` for each bit of its lanes' words, with a lane's slots counting on from its `slot`.
// The best of real scores crowd into few words, and then each word's bits are dealt out to the lanes.
template <class Use> DEVICE void visit_bits(uint32_t word, int slot, Use use) {
  const int lane = lane_index();
  uint32_t filled = __ballot_sync(ALL_LANES, word);
  if (__ballot_sync(ALL_LANES, __popc(word) > 2 * __popc(filled))) {
#pragma unroll 1
    for (; filled; filled &= filled - 1) {
      const int owner = __ffs(filled) - 1, first = __shfl_sync(ALL_LANES, slot, owner);
      const uint32_t bits = __shfl_sync(ALL_LANES, word, owner);
      if (bits >> lane & 1) use(first + __popc(bits & ((1u << lane) - 1)), 32 * owner + lane);
    }
  } else {
#pragma unroll 1
    for (; word; word &= word - 1) use(slot++, 32 * lane + __ffs(word) - 1);
  }
}

// Lists the scores of the warp's span whose bits are set.
DEVICE void list_scores(Scores scores, int first, uint32_t bits) {
  const float* values = opaque(scores.values + first);
  const int slot = bits ? atomicAdd(&shared().tally.inside, __popc(bits)) : 0;
  // A list that overflows has gaps, and no result comes from it.
  visit_bits(slot + __popc(bits) <= LIST ? bits : 0, slot, [&](int own, uint32_t place) {
    shared().columns[own] = first + place;
    cp_async_4(&shared().values[own], values + place);
  });
}

// Marks the scores above `range`. `span` holds the warp's first already, which are its only ones if the row is HELD.
// BY_MAXIMA, it does not read the later groups that lie wholly below the range.
template <bool HELD, bool BY_MAXIMA = false>
DEVICE void sweep(Span& span, Scores scores, Range range, Inside treatment, Maxima maxima = {}) {
  const float low = from_ordinal(range.low), high = from_ordinal(range.high);
  int above_count = 0;
  float2 next_maxima = {};  // a span ahead, or each span would wait for memory twice
  if (BY_MAXIMA) next_maxima = maxima.of_line(scores, 32 * threadIdx.x + held_scores());
#pragma unroll 1
  for (int first = warp_index() * SPAN; first < scores.count;) {
    const int line = first + 32 * lane_index();
    const uint32_t above = span.flags([&](float value) { return value > high; }) & real_bits(scores, line);
    const uint32_t inside = span.flags([&](float value) { return value >= low; }) & real_bits(scores, line) & ~above;
    first += held_scores();
    if (BY_MAXIMA && first < scores.count) {
      span.load_reaching(scores, first, next_maxima, low);
      next_maxima = maxima.of_line(scores, line + 2 * held_scores());
    } else if (!HELD && first < scores.count) {
      span.load(scores, first);
    }
    bitmap()[uint32_t(line) / 32] = above;
    above_count += __popc(above);
    if (treatment == Inside::COUNTED) {
      const int ties = warp_sum(__popc(inside));
      if (lane_index() == 0) span_ties()[line / SPAN] = ties, atomicAdd(&shared().tally.inside, ties);
    } else {
      list_scores(scores, first - held_scores(), inside);
    }
    if (HELD) break;
  }
  above_count = warp_sum(above_count);
  if (lane_index() == 0) atomicAdd(&shared().tally.above, above_count);
  cp_async_wait_all();
}

DEVICE void mark(uint32_t column) { atomicOr(&bitmap()[column / 32], 1u << column % 32); }

DEVICE void mark_listed(float cutoff) {
  visit_list_by_fours([&](int first, const float (&scores)[4]) {
    const int4 four = *reinterpret_cast<const int4*>(shared().columns + first);
    const int columns[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool wins = scores[i] >= cutoff;  // the others mark nothing, in a word that is sure to exist
      atomicOr(&bitmap()[uint32_t(wins ? columns[i] : four.x) / 32], uint32_t(wins) << uint32_t(columns[i]) % 32);
    }
  });
}

// Marks the listed scores above `cutoff`. Those that equal it are counted into `span_ties()`, and their total returned.
DEVICE int mark_listed_but_ties(float cutoff) {
  clear_bins(span_ties());
  if (threadIdx.x == 0) shared().few_count = 0;
  __syncthreads();
  visit_list([&](int i, float value) {
    if (value > cutoff) mark(shared().columns[i]);
    if (value == cutoff) atomicAdd(&span_ties()[shared().columns[i] / SPAN], 1), atomicAdd(&shared().few_count, 1);
  });
  __syncthreads();
  return shared().few_count;
}

// Marks the first `wanted` scores that equal `cutoff`. It reads only the spans that hold them.
DEVICE void mark_first_ties(Scores scores, float cutoff, int wanted) {
  const int lane = lane_index(), warp = warp_index();
#pragma unroll 1
  for (int round = 0; round < scores.count && wanted > 0; round += held_scores()) {
    const int ties = lane * SPAN < min(held_scores(), scores.count - round) ? span_ties()[round / SPAN + lane] : 0;
    const Prefix spans = prefix_at(ties, warp);
    if (__shfl_sync(ALL_LANES, ties, warp) && spans.before < wanted) {
      const int first = round + warp * SPAN, line = first + 32 * lane;
      Span span;
      span.load(scores, first);
      const uint32_t tied = span.flags([&](float value) { return value == cutoff; }) & real_bits(scores, line);
      bitmap()[line / 32] |= without_last(tied, spans.before + sum_through_lane(__popc(tied)) - wanted);
    }
    wanted -= spans.total;
  }
}

// Turns the block's bits into `shared().columns`, ascending, and returns how many there are. A barrier must follow.
// A thread has four cursors under way, since each step waits long on the one before.
DEVICE int list_marked(int count) {
  const int4* bitmap_fours = reinterpret_cast<const int4*>(bitmap());
  const int fours = ceil_div(count, 128), each = over_power_of_two(fours + blockDim.x - 1, blockDim.x);
  const int first = threadIdx.x * each, stop = min(first + each, fours);
  __syncthreads();
  int own = 0;
#pragma unroll 1
  for (int four = first; four < stop; ++four) {
    const int4 words = bitmap_fours[four];
    own += __popc(words.x) + __popc(words.y) + __popc(words.z) + __popc(words.w);
  }
  const Prefix prefix = prefix_in_block(own, shared().warp_sums);
  int* next = shared().columns + prefix.before;
#pragma unroll 1
  for (int four = first; four < stop; ++four) {
    const int4 words = bitmap_fours[four];
    uint32_t left[4] = {uint32_t(words.x), uint32_t(words.y), uint32_t(words.z), uint32_t(words.w)};
    int* cursors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) cursors[i] = next += __popc(left[i]);
#pragma unroll 1
    for (int taken = 1; left[0] | left[1] | left[2] | left[3]; ++taken)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int bit = 31 - __clz(left[i]);
        if (left[i]) cursors[i][-taken] = 32 * (4 * four + i) + bit;
        left[i] &= ~(1u << (bit & 31));
      }
  }
  return prefix.total;
}

// The same for a word a thread. If they are DENSE, so many bits are set that testing each beats searching for them.
template <bool DENSE> DEVICE int list_marked_words(int count) {
  __syncthreads();
  const int first = 32 * threadIdx.x;
  const uint32_t word = first < count ? bitmap()[threadIdx.x] : 0;
  const Prefix prefix = prefix_in_block(__popc(word), shared().warp_sums);
  if (!DENSE)
    visit_bits(word, prefix.before, [&](int slot, int place) { shared().columns[slot] = first / SPAN * SPAN + place; });
  if (!DENSE || !word) return prefix.total;
  int* next = shared().columns + prefix.before;
  int* cursors[4] = {next, next + __popc(word << 24), next + __popc(word << 16), next + __popc(word << 8)};
#pragma unroll
  for (int turn = 0; turn < 32; ++turn) {
    const int byte = turn % 4, bit = 8 * byte + turn / 4;
    if (word >> bit & 1) *cursors[byte]++ = first + bit;
  }
  return prefix.total;
}

}  // namespace selection
