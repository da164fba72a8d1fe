// The exact top k of rows that are cheap to read twice, since the registers or the caches hold them.
//
// The first pass counts the scores into bins, which a sample has laid around the cut-off. The second marks the scores
// above the cut-off's bin, and lists the few inside it. Their winners are marked too, and the marks are written out in
// order. Only the list's order depends on timing, and nothing depends on that.

#pragma once

#include "include/ptx/cluster.cuh"
#include "include/ptx/dependent_launch.cuh"
#include "include/shared_size.cuh"
#include "include/warps.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/results.cuh"
#include "selection/scores.cuh"
#include "selection/two_pass/few.cuh"
#include "selection/two_pass/histogram.cuh"
#include "selection/two_pass/marks.cuh"
#include "selection/two_pass/radix.cuh"
#include "selection/two_pass/sample.cuh"
#include "selection/two_pass/shared.cuh"

namespace selection::two_pass {

DEVICE void encode(Span& span, Ruler ruler) {
#pragma unroll
  for (float& value : span.values) value = ruler.code<BINS>(value);
}

// `span` holds the warp's first scores, and is left with the codes of its last.
DEVICE void count_scores(const Part& part, Ruler ruler, Span& span) {
#pragma unroll 1
  for (int index = part.first_own; index < part.stop_own;) {
    part.blank_stale_scores(span, index), encode(span, ruler);
#pragma unroll
    for (float code : span.values) count_code(shared().bins, code);
    if (++index < part.stop_own) span.load(part.row, index * SPAN);
  }
}

struct Sides {
  uint32_t above, inside;
};

// A bit for each of a lane's codes. Below, inside and above are digits in base 4, which the mantissa of 2^23 collects.
DEVICE Sides compare(const Span& span, int bin) {
  const float shift = (1 - FIRST_CODE / CODE_STEP - bin) / 2;
  float digits[4] = {1 << 23, 1 << 23, 1 << 23, 1 << 23};
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    float& own = digits[i / 16 * 2 + i % 2];
    own = fmaf(__saturatef(fmaf(span.values[i], 0.5f / CODE_STEP, shift)), 2 << i % 16 / 2 * 2, own);
  }
  const auto joined = [&](int i) { return __float_as_int(digits[i]) & 0xFFFF | __float_as_int(digits[i + 2]) << 16; };
  const uint32_t even = joined(0), odd = joined(1), LOW = 0x55555555;
  return {even >> 1 & LOW | odd & ~LOW, even & LOW | odd << 1 & ~LOW};
}

// It goes backwards, from the codes that `span` still holds.
DEVICE void mark_scores(const Part& part, int topk, Ruler ruler, int bin, int earlier_few, Span& span) {
#pragma unroll 1
  for (int index = part.stop_own - 1; index >= part.first_own;) {
    const Sides sides = compare(span, bin);
    list_few(part, index, sides.inside, earlier_few);
    mark_span(part, topk, index, Span::by_line(sides.above));
    if (--index < part.first_own) break;
    span.load({part.row.values, (index + 1) * SPAN}, index * SPAN);  // a whole one, as the compiler can see
    encode(span, ruler);
  }
}

DEVICE void discard_scores(const Part& part) {
#pragma unroll 1
  for (int line = part.first_own * SPAN + 32 * lane_index(); line < min(part.stop_own * SPAN, part.row.count);
       line += SPAN)
    discard_line(part.row.values + line);
}

DEVICE void select(const Arguments& args) {
  // After a scorer, which has itself waited for whatever came before, only the scores are still to come.
  if (args.stop_key <= args.topk || args.visible_is_new) pdl_wait_and_trigger();
  const int seen = min(args.visible[own_row()], args.stop_key);
  if (gridDim.y > 1) {
    if (threadIdx.x == 0) {
      shared().bins_received[0].init(1), shared().bins_received[1].init(1), shared().few_received.init(1);
      fence_mbarrier_init();
    }
    __syncwarp();
    cluster_arrive();
  }
  clear(shared().bins), clear(shared().sample_bins);
  if (threadIdx.x == 0) shared().few_count = shared().earlier_marks = 0;
  if (gridDim.y > 1) cluster_wait();
  if (seen <= args.topk) {
    pdl_wait_and_trigger();
    if (blockIdx.y == 0) write_short_row<false>(args, seen);
    return;
  }
  const Part part(args, seen);
  Sample sample(args, part.row);
  if (blockIdx.y >= part.blocks) return;
  pdl_wait_and_trigger();
  sample.load();
  Span span;
  if (part.first_own < part.stop_own) span.load(part.row, part.first_own * SPAN);
  const Ruler ruler = lay_bins(sample, seen, args.topk);
  count_scores(part, ruler, span);
  const Found found = find_bin(args.topk, part.blocks, 0);
  if (found.bin == 0 || found.row.inside > FEW) return finish_by_radix(args, seen);  // the first bin has NaN too
  if (part.blocks > 1 && threadIdx.x == 0) shared().few_received.arrive_expect_tx(8 * found.row.inside);
  const Tally earlier = earlier_around(found.bin);
  mark_scores(part, args.topk, ruler, found.bin, earlier.inside, span);
  __syncthreads();
  if (args.discards) discard_scores(part);
  mark_few(part, args.topk, found.row.inside, args.topk - found.row.above);
  __syncthreads();
  write_marked(args, part, earlier.above + shared().earlier_marks);
}

}  // namespace selection::two_pass

EXPORT_SHARED_SIZE(select_in_two_passes, selection::two_pass::Shared);

KERNEL_WITHIN(64) select_in_two_passes(const __grid_constant__ selection::Arguments args) {
  selection::two_pass::select(args);
}
