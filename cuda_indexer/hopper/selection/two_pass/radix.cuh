// Finds the cut-off of any scores, a byte at a time, where the sample misled or too many scores share a bin.

#pragma once

#include "include/ptx/numbers.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/results.cuh"
#include "selection/scores.cuh"
#include "selection/two_pass/histogram.cuh"
#include "selection/two_pass/marks.cuh"
#include "selection/two_pass/shared.cuh"

namespace selection::two_pass {

// Orders the scores as unsigned numbers. Subtracting gives both zeros one sign, and every NaN the lowest rank.
DEVICE uint32_t flip_unless_negative(int bits) { return bits ^ ~(bits >> 31) & 0x7FFFFFFF; }
DEVICE uint32_t to_rank_order(float score) { return flip_unless_negative(__float_as_int(subtract_from_zero(score))); }
DEVICE float from_rank_order(uint32_t order) { return -__int_as_float(flip_unless_negative(order)); }

// The warp calls `use(index, span)` for each of its spans.
template <class Use> DEVICE void visit_spans(const Part& part, Use use) {
#pragma unroll 1
  for (int index = part.first_own; index < part.stop_own; ++index) {
    Span span;
    span.load(part.row, index * SPAN), part.blank_stale_scores(span, index);
    use(index, span);
  }
}

DEVICE void count_byte(const Part& part, uint32_t prefix, int shift) {
  visit_spans(part, [&](int, const Span& span) {
#pragma unroll
    for (float value : span.values)
      atomicAdd(&shared().bins[min((to_rank_order(value) >> shift) - prefix, uint32_t(BINS))], 1);
  });
}

// Marks the scores above `cutoff`, and the block's first `ties` of those that equal it.
DEVICE void mark_with_ties(const Part& part, int topk, float cutoff, int ties) {
  const auto is_tied = [&](float value) { return value == cutoff; };
  int own = 0;
  visit_spans(part, [&](int, const Span& span) { own += __popc(span.flags(is_tied)); });
  ties -= uniform(prefix_in_block(own, shared().warp_sums).before);
  visit_spans(part, [&](int index, const Span& span) {
    const uint32_t tied = span.flags(is_tied);
    const int excess = sum_through_lane(__popc(tied)) - ties;
    ties -= warp_sum(__popc(tied));
    mark_span(part, topk, index, span.flags([&](float value) { return value > cutoff; }) | without_last(tied, excess));
  });
  __syncthreads();
}

// A call that nothing follows, so that it costs the usual way no registers, and no instructions to fetch.
DEVICE_CALL void finish_by_radix(const Arguments& args, int count) {
  const Part part(args, count);
  Tally earlier = {};
  uint32_t prefix = 0;
  int above = 0;
#pragma unroll 1
  for (int round = 1; round <= 4; ++round) {
    clear(shared().bins);
    __syncthreads();
    count_byte(part, prefix <<= 8, 32 - 8 * round);
    const Found found = find_bin(args.topk - above, part.blocks, round);
    const Tally within = earlier_around(found.bin);
    prefix += found.bin, above += found.row.above, earlier = {earlier.above + within.above, within.inside};
  }
  const float cutoff = from_rank_order(prefix);
  const bool has_k = cutoff == cutoff;  // or all but fewer than k are NaN
  if (!has_k && blockIdx.y == 0) write_positions(args, above, args.topk, [](int) { return -1; });
  const int earlier_ties = has_k ? min(earlier.inside, args.topk - above) : 0;
  mark_with_ties(part, args.topk, has_k ? cutoff : from_ordinal(-INFINITE),
                 has_k ? args.topk - above - earlier_ties : args.topk);
  write_marked(args, part, earlier.above + earlier_ties);
}

}  // namespace selection::two_pass
