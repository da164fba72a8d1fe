// The exact top k of each row, in order of position. These kernels read a row once; two_pass.cuh reads it twice.
//
// A block, or a cluster of them, takes a row. A histogram guesses a range of scores that holds the cut-off: of the
// whole row if it fits the block's registers, else of the scorer's sample. One sweep then sets a bit for each score
// above the range and lists those within it. Its counts prove the guess, or send the row back to histograms of every
// score. The list's winners get their bits, and the bits are written out in order. Only the list's order depends on
// timing, and nothing depends on that.

#include "include/ptx/cluster.cuh"
#include "include/ptx/dependent_launch.cuh"
#include "include/shared_size.cuh"
#include "include/warps.cuh"
#include "selection/cutoff.cuh"
#include "selection/guess.cuh"
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/lists.cuh"
#include "selection/marks.cuh"
#include "selection/results.cuh"
#include "selection/shared.cuh"
#include "selection/two_pass.cuh"

namespace selection {

constexpr int SHORT_LIST = 1024;         // listing more takes longer than another histogram of a short row
constexpr int LONG_LIST = LIST * 7 / 8;  // a sample that promises more would often overflow the list

DEVICE Maxima scorers_maxima(const Arguments& args, const Part& part) {
  const float* window = part.row.values + part.carried + args.sample_start;
  const int first_known = own_row() < args.first_row_with_maxima ? part.own.count : part.carried - part.start;
  return {window + (part.start - part.carried) / SAMPLE_STRIDE * 2, first_known};
}

template <bool HELD, bool BY_MAXIMA> DEVICE Progress search_by_guess(const Arguments& args, const Part& part) {
  Span span;
  const Range range = HELD ? guess_from_row(args, part.row, span) : guess_from_sample<BY_MAXIMA>(args, part, span);
  if (range.inside > (HELD ? SHORT_LIST : LONG_LIST)) return {};
  sweep<HELD, BY_MAXIMA>(span, part.own, range, Inside::LISTED, scorers_maxima(args, part));
  return find_in_lists(range, part.blocks, args.topk);
}

// Sets the bits where the guess failed. Histograms of ordinals close in on the cut-off for any scores, and ties at it
// go to the lowest positions.
DEVICE void mark_by_radix(const Part& part, int topk, Progress progress) {
  Range range = progress.range;
  sync(part.blocks);
  if (!progress.listed) {
    if (threadIdx.x == 0) shared().tally = {};
    range = narrow(range, part.blocks, topk, SHORT_LIST, [&](OrdinalCounter& count) { visit_spans(part.own, count); });
    progress.listed = range.low != range.high;
    Span span;
    span.load(part.own, warp_index() * SPAN);
    sweep<false>(span, part.own, range, progress.listed ? Inside::LISTED : Inside::COUNTED);
    sync(progress.listed ? part.blocks : 1);
  }
  int own_ties = shared().tally.inside;
  if (progress.listed) {
    if (range.above + range.inside > topk && range.low != range.high)
      range = narrow(range, part.blocks, topk, 0,
                     [&](OrdinalCounter& count) { visit_list([&](int, float value) { count(value); }); });
    if (range.above + range.inside <= topk) return mark_listed(from_ordinal(range.low));
    own_ties = mark_listed_but_ties(from_ordinal(range.low));
  }
  const int earlier_ties = prefix_in_cluster(shared().tied, own_ties, part.blocks).before;
  mark_first_ties(part.own, from_ordinal(range.low), topk - range.above - earlier_ties);
}

// A call that nothing follows, so that it costs a good guess no registers, and no instructions to fetch.
template <bool WITH_SCORES> DEVICE_CALL void finish_by_radix(const Arguments& args, Progress progress) {
  const Part part(args, args.visible[own_row()]);
  mark_by_radix(part, args.topk, progress);
  const int count = list_marked(part.own.count);
  __syncthreads();
  write_listed<WITH_SCORES>(args, part, count, prefix_in_cluster(shared().kept, count, part.blocks));
  if (part.blocks > 1) cluster_sync();  // no block may leave while another reads its memory
}

// A row that is HELD in one block's registers gets code of its own, which is half as long.
template <bool HELD, bool WITH_SCORES, bool BY_MAXIMA = false>
DEVICE void select_row(const Arguments& args, Part part) {
  if (HELD) part.own = part.row, part.blocks = 1, part.start = 0;
  const Progress progress = search_by_guess<HELD, BY_MAXIMA>(args, part);
  if (!progress.is_done(args.topk)) return finish_by_radix<WITH_SCORES>(args, progress);
  mark_listed(from_ordinal(progress.range.low));
  const int count =
      HELD || part.own.count <= held_scores() ? list_marked_words<HELD>(part.own.count) : list_marked(part.own.count);
  __syncthreads();
  write_listed<WITH_SCORES>(args, part, count, {progress.earlier, args.topk});
}

template <bool WITH_SCORES, bool BY_MAXIMA = false> DEVICE void select(const Arguments& args) {
  // After a scorer, which has itself waited for whatever came before, only the scores are still to come.
  if (args.stop_key <= args.topk || args.visible_is_new) pdl_wait_and_trigger();
  const int seen = args.visible[own_row()];
  if (gridDim.y > 1) prepare_exchanges();
  prepare_lists();
  if (gridDim.y > 1) cluster_wait();
  if (seen <= max(args.topk, args.first_key)) {  // or it ended in an earlier window
    pdl_wait_and_trigger();
    if (blockIdx.y == 0 && (WITH_SCORES || args.first_key == 0)) write_short_row<WITH_SCORES>(args, seen);
    return;
  }
  const Part part(args, seen);
  if (blockIdx.y >= part.blocks) return;
  if (part.row.count <= held_scores()) select_row<true, WITH_SCORES>(args, part);
  else select_row<false, WITH_SCORES, BY_MAXIMA>(args, part);
}

}  // namespace selection

EXPORT_SHARED_SIZE(select_best, selection::Shared);
EXPORT_SHARED_SIZE(select_by_maxima, selection::Shared);
EXPORT_SHARED_SIZE(select_with_scores, selection::Shared);

KERNEL(selection::MOST_THREADS) select_best(const __grid_constant__ selection::Arguments args) {
  selection::select<false>(args);
}

KERNEL(selection::MOST_THREADS) select_by_maxima(const __grid_constant__ selection::Arguments args) {
  selection::select<false, true>(args);
}

// A kernel of its own, so that a caller who wants no scores pays nothing for them.
KERNEL(selection::MOST_THREADS) select_with_scores(const __grid_constant__ selection::Arguments args) {
  selection::select<true>(args);
}
