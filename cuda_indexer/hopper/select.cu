// The exact top k of each row, in order of position.
//
// A block, or a cluster of them, takes a row. A histogram guesses a range of scores that holds the cut-off: of the
// whole row if it fits the block's registers, else of a sample. One sweep then sets a bit for each score above the
// range and lists those within it. Its counts prove the guess, or send the row back to histograms of every score. The
// list's winners get their bits, and the bits are written out in order. Only the list's order depends on timing, and
// nothing depends on that.

namespace selection {

constexpr int USUAL_SAMPLE_STRIDE = 16, MOST_SAMPLE_STRIDE = 32, LEAST_SAMPLE_RANK = 32;
constexpr int SHORT_LIST = 1024;   // listing more takes longer than another histogram of a short row
constexpr int POOLED_AT_ONCE = 3;  // fours of scores, for a thread
constexpr int LONG_ROW = 1 << 16;  // past it, the sparser sample saves more than its longer list costs
constexpr float SAMPLE_DEVIATIONS = 4.5f;
constexpr float SAMPLE_STRETCH = 2;  // a sample's ranks may lie above the scores that its bins are laid over

// One piece in `stride` of a row, and the ranks in it between which the row's cut-off should lie.
struct Sample {
  int stride, first_rank, last_rank;

  // With more, a sample's list might overflow.
  DEVICE int most_inside() const { return stride == 1 ? SHORT_LIST : over_power_of_two(LIST * 7 / 8, stride); }
};

DEVICE Sample choose_sample(int count, int topk) {
  const int held = held_scores(), most = min(topk / LEAST_SAMPLE_RANK, MOST_SAMPLE_STRIDE);
  if (most < 2) return {1, topk, topk};
  // Strides are powers of two.
  const int fitting = 2 << (31 - __clz(over_power_of_two(count - 1, held)));
  const int wanted = count > LONG_ROW && topk <= LIST / 2 ? MOST_SAMPLE_STRIDE : USUAL_SAMPLE_STRIDE;
  const int stride = min(max(fitting, wanted), 1 << (31 - __clz(most)));
  // How many of the best a sample holds is near Poisson, whose square root is near normal, with a deviation of a half.
  const float rank = over_power_of_two(topk, stride), root = rank * rsqrtf(rank);
  const float low = root - SAMPLE_DEVIATIONS / 2, high = root + SAMPLE_DEVIATIONS / 2;
  return {stride, int(low * low), int(high * high)};
}

// Copies every block's list into `pool`, if they fit together, and returns the row's counts.
DEVICE Tally pool_lists(float* pool, int blocks) {
  sync(blocks);
  if (blocks == 1) return shared().tally;
  const Tally each = lane_index() < blocks ? *in_cluster_block(&shared().tally, lane_index()) : Tally{};
  // Each warp copies from one block, and starts before it knows how long that list is.
  const int warp = threadIdx.x / 32, block = warp & (blocks - 1), step = 4 * over_power_of_two(blockDim.x, blocks);
  const float* values = in_cluster_block(shared().values, block);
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

// How far the usual way got: to a range that holds the cut-off, whose scores may be listed and all above them marked.
struct Progress {
  Range range;
  bool listed;
};

// Sets the bits of the row's best `topk` that lie in the block's part, or says how far it got.
template <bool HELD> DEVICE bool mark_quickly(const Part& part, int topk, Progress& progress) {
  const Sample sample = HELD ? Sample{1, topk, topk + STALE_SCORES} : choose_sample(part.row.count, topk);
  if (threadIdx.x == 0) shared().tally = {};
  // A warp's spans of the sample are adjacent, so that the warps' first ones cover the row between them.
  const int spans = HELD ? 1 : over_power_of_two(part.row.count - 1, held_scores() * sample.stride) + 1;
  const int first = warp_index() * spans * SPAN;
  const bool loaded = first * sample.stride < part.row.count;
  follow_previous_kernel();
  if (!HELD && sample.stride == 1) return false;
  Span span;
  if (loaded) span.load(part.row, first, sample.stride);
  const Ruler ruler = lay_bins(span, loaded, HELD ? 1 : SAMPLE_STRETCH);
#pragma unroll 1
  for (int next = first + SPAN; loaded; next += SPAN) {
#pragma unroll
    for (float value : span.values) atomicAdd(&shared().bins[ruler.bin(value)], 1);
    if (next == first + spans * SPAN || next * sample.stride >= part.row.count) break;
    span.load(part.row, next, sample.stride);
  }
  if (!HELD) span.load(part.own, warp_index() * SPAN);
  Range range = ruler.ordinals(find_bins(sample.first_rank, sample.last_rank, 1));
  if (HELD) range.inside = min(range.inside, part.row.count - range.above);  // the lowest bin has the spans' NaN too
  if (range.inside > sample.most_inside()) return false;

  sweep<HELD>(span, part.own, range, Inside::LISTED);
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

// Does the rest, whatever the scores are.
DEVICE void mark_surely(const Part& part, int topk, Progress progress) {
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

// A call that nothing follows, so that it costs the usual way no registers, and no instructions to fetch.
DEVICE_CALL void finish_surely(const Arguments& args, Progress progress) {
  const Part part(args, args.visible[own_row()]);
  mark_surely(part, args.topk, progress);
  const int count = list_marked(part.own.count);
  __syncthreads();
  write_listed(args, part, count, prefix_in_cluster(shared().kept, count, part.blocks));
}

// A row that is HELD in one block's registers gets code of its own, which is half as long.
template <bool HELD> DEVICE void select_row(const Arguments& args, Part part) {
  if (HELD) part.own = part.row, part.blocks = 1, part.start = 0, part.list = shared().values;
  Progress progress = {};
  if (!mark_quickly<HELD>(part, args.topk, progress)) return finish_surely(args, progress);
  const int count = HELD ? list_densely_marked(part.own.count) : list_marked(part.own.count);
  __syncthreads();
  write_listed(args, part, count, {part.blocks > 1 ? shared().earlier.above : 0, args.topk});
}

}  // namespace selection

KERNEL(1024) select_best(const __grid_constant__ selection::Arguments args) {
  using namespace selection;
  // After a scorer, which has itself waited for whatever came before, only the scores are still to come.
  if (args.stop_key <= args.topk) follow_previous_kernel();
  const int seen = args.visible[own_row()];
  if (seen <= max(args.topk, args.first_key)) {
    follow_previous_kernel();
    if (args.first_key == 0 && blockIdx.y == 0)
      write_places(args, 0, args.topk, [&](int i) { return i < seen ? i : -1; });
    return;
  }
  const Part part(args, seen);
  if (blockIdx.y >= part.blocks) return;
  if (part.row.count <= held_scores()) select_row<true>(args, part);
  else select_row<false>(args, part);
}
