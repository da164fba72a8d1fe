// The exact top k of each row, in order of position.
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
#include "selection/launch.cuh"  // generated from launch.py
#include "selection/marks.cuh"
#include "selection/results.cuh"
#include "selection/shared.cuh"

namespace selection {

constexpr int SHORT_LIST = 1024;   // listing more takes longer than another histogram of a short row
constexpr int POOLED_AT_ONCE = 3;  // fours of scores, for a thread
constexpr float SAMPLE_DEVIATIONS = 4.5f;
constexpr float SAMPLE_STRETCH = 2;  // a sample's ranks may lie above the scores that its bins are laid over

// Some of a row's scores, and the ranks among them between which its cut-off should lie. Rank 0 is above them all.
struct Sample {
  Scores scores;
  int first_rank, last_rank;
  int most_inside;  // that are worth a sweep
};

DEVICE Sample whole_row(const Arguments& args, const Part& part) {
  return {part.row, args.topk, args.topk + STALE_SCORES, SHORT_LIST};
}

DEVICE Sample scorers_sample(const Arguments& args, const Part& part) {
  const float* values = part.row.values + part.carried + args.sample_start - part.carried / SAMPLE_STRIDE;
  // How many of the best a sample holds is near Poisson, whose square root is near normal, with a deviation of a half.
  const float rank = float(args.topk) / SAMPLE_STRIDE, root = rank * rsqrtf(rank);
  const float low = fmaxf(root - SAMPLE_DEVIATIONS / 2, 0), high = root + SAMPLE_DEVIATIONS / 2;
  return {{values, ceil_div(part.row.count, SAMPLE_STRIDE)},
          int(low * low),
          int(high * high),
          LIST * 7 / 8 / SAMPLE_STRIDE};
}

DEVICE Maxima scorers_maxima(const Arguments& args, const Part& part) {
  const float* window = part.row.values + part.carried + args.sample_start + args.sample_to_maxima;
  const int first_known = own_row() < args.first_row_with_maxima ? part.own.count : part.carried - part.start;
  return {window + (part.start - part.carried) / SAMPLE_STRIDE, first_known};
}

// A range that should hold the cut-off, with the sample's counts. `span` receives the warp's first of the block's part.
template <bool HELD> DEVICE Range guess(const Sample& sample, const Part& part, Span& span) {
  // A warp's spans of the sample are adjacent, so that the warps' first ones cover the row between them.
  const int spans = HELD ? 1 : over_power_of_two(sample.scores.count - 1, held_scores()) + 1;
  const int first = warp_index() * spans * SPAN, stop = min(first + spans * SPAN, sample.scores.count);
  pdl_wait_and_trigger();
  if (first < stop) span.load(sample.scores, first);
  const Ruler ruler = lay_bins(span, first < stop, HELD ? 1 : SAMPLE_STRETCH);
#pragma unroll 1
  for (int next = first + SPAN; first < stop; next += SPAN) {
#pragma unroll
    for (float value : span.values) atomicAdd(&shared().bins[ruler.bin(value)], 1);
    if (HELD || next >= stop) break;
    span.load(sample.scores, next);
  }
  if (!HELD) span.load(part.own, warp_index() * SPAN);
  Range range = ruler.ordinals(find_bins(max(sample.first_rank, 1), sample.last_rank, 1));
  range.inside = min(range.inside, sample.scores.count - range.above);  // the lowest bin has the spans' NaN too
  if (!HELD && sample.first_rank == 0) range.high = INFINITE;
  return range;
}

// Copies every block's list into `pool`, if they fit together, and returns the row's counts.
DEVICE Tally pool_lists(float* pool, int blocks) {
  sync(blocks);
  if (blocks == 1) return shared().tally;
  const Tally each = lane_index() < blocks ? *map_shared_rank(&shared().tally, lane_index()) : Tally{};
  // Each warp copies from one block, and starts before it knows how long that list is.
  const int warp = threadIdx.x / 32, block = warp & (blocks - 1), step = 4 * over_power_of_two(blockDim.x, blocks);
  const float* values = map_shared_rank(shared().values, block);
  int first = 4 * (32 * over_power_of_two(warp, blocks) + lane_index());
  float4 fours[POOLED_AT_ONCE];
  const auto fetch = [&] {
#pragma unroll
    for (int i = 0; i < POOLED_AT_ONCE; ++i)
      fours[i] = *reinterpret_cast<const float4*>(values + min(first + i * step, LIST - 4));
  };
  fetch();
  const Prefix listed = prefix_at(each.inside, block);
  const int count = listed.total <= LIST ? __shfl_sync(ALL_LANES, each.inside, block) : 0;
#pragma unroll 1
  while (first < count) {
#pragma unroll
    for (int i = 0; i < POOLED_AT_ONCE; ++i, first += step) {
      const float four[4] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j)
        if (first + j < count) pool[listed.before + first + j] = four[j];
    }
    if (first < count) fetch();
  }
  const Tally earlier = lane_index() < blockIdx.y ? each : Tally{};
  if (warp == 0) shared().earlier = {warp_sum(earlier.above), warp_sum(earlier.inside)};
  __syncthreads();
  return {warp_sum(each.above), listed.total};
}

// Adds them to `shared().earlier.above`, which is then where the block's own begin in the result.
DEVICE void count_earlier_winners(const float* pool, float cutoff) {
  int winners = 0;
  visit({pool, shared().earlier.inside}, [&](int, float value) { winners += value >= cutoff; });
  winners = warp_sum(winners);
  if (lane_index() == 0) atomicAdd(&shared().earlier.above, winners);
}

// How far the guess got: to a range that holds the cut-off, whose scores may be listed and all above them marked.
struct Progress {
  Range range;
  bool listed;
};

// Sets the bits of the row's best `topk` that lie in the block's part, or says how far it got.
template <bool HELD, bool BY_MAXIMA>
DEVICE bool mark_by_guess(const Arguments& args, const Part& part, Progress& progress) {
  const int topk = args.topk;
  const Sample sample = HELD ? whole_row(args, part) : scorers_sample(args, part);
  if (threadIdx.x == 0) shared().tally = {};
  Span span;
  Range range = guess<HELD>(sample, part, span);
  if (range.inside > sample.most_inside) return false;

  sweep<HELD, BY_MAXIMA>(span, part.own, range, Inside::LISTED, scorers_maxima(args, part));
  clear_bins();
  const Tally tally = pool_lists(part.list, part.blocks);
  if (tally.above >= topk || tally.above + tally.inside < topk) return false;
  range.above = tally.above, range.inside = tally.inside;
  const bool listed = range.inside <= LIST;
  if (listed && range.above + range.inside > topk) range = find_in_list(range, {part.list, range.inside}, topk);
  progress = {range, listed};
  if (range.above + range.inside > topk) return false;
  const float cutoff = from_ordinal(range.low);
  mark_listed(cutoff);
  if (part.blocks > 1) count_earlier_winners(part.list, cutoff);
  return true;
}

// Sets the bits where the guess failed. Histograms of ordinals close in on the cut-off for any scores, and ties at it
// go to the lowest positions.
DEVICE void mark_by_radix(const Part& part, int topk, Progress progress) {
  Range range = progress.range;
  if (!progress.listed) {
    sync(part.blocks);
    if (threadIdx.x == 0) shared().tally = {};
    range = narrow(range, part.blocks, topk, SHORT_LIST, [&](OrdinalCounter& count) { visit_spans(part.own, count); });
    progress.listed = range.low != range.high;
    Span span;
    span.load(part.own, warp_index() * SPAN);
    sweep<false>(span, part.own, range, progress.listed ? Inside::LISTED : Inside::COUNTED);
    if (progress.listed) pool_lists(part.list, part.blocks);
    else __syncthreads();
  }
  int own_ties = shared().tally.inside;
  if (progress.listed) {
    const Scores list = {part.list, range.inside};
    if (range.above + range.inside > topk && range.low != range.high)
      range = narrow(range, 1, topk, 0,
                     [&](OrdinalCounter& count) { visit(list, [&](int, float value) { count(value); }); });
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
}

// A row that is HELD in one block's registers gets code of its own, which is half as long.
template <bool HELD, bool WITH_SCORES, bool BY_MAXIMA = false> DEVICE void select_row(const Arguments& args, Part part) {
  if (HELD) part.own = part.row, part.blocks = 1, part.start = 0, part.list = shared().values;
  Progress progress = {};
  if (!mark_by_guess<HELD, BY_MAXIMA>(args, part, progress)) return finish_by_radix<WITH_SCORES>(args, progress);
  const int count = HELD ? list_densely_marked(part.own.count) : list_marked(part.own.count);
  __syncthreads();
  write_listed<WITH_SCORES>(args, part, count, {part.blocks > 1 ? shared().earlier.above : 0, args.topk});
}

template <bool WITH_SCORES, bool BY_MAXIMA = false> DEVICE void select(const Arguments& args) {
  // After a scorer, which has itself waited for whatever came before, only the scores are still to come.
  if (args.stop_key <= args.topk || args.visible_is_new) pdl_wait_and_trigger();
  const int seen = args.visible[own_row()];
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
