// The exact top k of each row, in order of position.
//
// A block, or a cluster of them, takes a row. A histogram guesses a range of scores that holds the cut-off: of the whole
// row if it fits the block's registers, else of a sample. One sweep then sets a bit for each score above the range and
// lists those within it. Its counts prove the guess, or send the row back to histograms of every score. The list's
// winners get their bits, and the bits are written out in order. Atomics only count, so the result does not depend on
// their timing.

namespace selection {

constexpr int MOST_SAMPLE_STRIDE = 32, LEAST_SAMPLE_RANK = 32;
constexpr int LONG_ROW = 1 << 16;
constexpr float SAMPLE_DEVIATIONS = 4;
constexpr float SAMPLE_STRETCH = 2;  // a sample's ranks may lie above the scores that its bins are laid over

struct Arguments {
  float* scores;  // where there are several windows, `depth` positions and `depth` scores precede each row
  const int* visible;
  int* out;
  int64_t score_stride, out_row_stride, out_column_stride;
  int first_key, stop_key, topk, depth, bitmap_words;
};

DEVICE int64_t own_row() { return gridDim.x - 1 - blockIdx.x; }  // a prefill's longest rows first

// A block's part of a row. The best of the earlier windows stand first, as the lower positions that they are.
struct Part {
  Scores row, own;
  int carried, blocks, start;
  bool in_last_window;
  float* list;  // of the whole row

  DEVICE Part(const Arguments& args, int seen) {
    carried = args.first_key ? args.depth : 0;
    row = {args.scores + own_row() * args.score_stride - carried, carried + min(seen, args.stop_key) - args.first_key};
    blocks = row.count > held_scores() ? gridDim.y : 1;
    const int length = over_power_of_two(ceil_div(row.count, SPAN) + blocks - 1, blocks) * SPAN;
    start = blockIdx.y * length;
    own = {row.values + start, max(min(row.count - start, length), 0)};
    in_last_window = seen <= args.stop_key;
    list = blocks > 1 ? reinterpret_cast<float*>(bitmap() + args.bitmap_words) : shared().values;
  }
};

// One piece in `stride` of a row, and the ranks in it between which the row's cut-off should lie.
struct Sample {
  int stride, first_rank, last_rank;

  DEVICE int most_inside() const { return stride == 1 ? LIST : over_power_of_two(LIST * 3 / 4, stride); }
};

DEVICE Sample choose_sample(int count, int topk) {
  const int held = held_scores(), most = min(topk / LEAST_SAMPLE_RANK, MOST_SAMPLE_STRIDE);
  if (count <= held || most < 2) return {1, topk, topk};
  const int fitting = 2 << (31 - __clz(over_power_of_two(count - 1, held)));
  const int stride = min(max(fitting, count > LONG_ROW ? MOST_SAMPLE_STRIDE : USUAL_SAMPLE_STRIDE), 1 << (31 - __clz(most)));
  const int rank = over_power_of_two(topk, stride), margin = int(SAMPLE_DEVIATIONS * rank * rsqrtf(rank));
  return {stride, rank - margin, rank + margin};
}

// Copies every block's list into `pool`, if they fit together, and returns the row's counts.
DEVICE Tally pool_lists(float* pool, int blocks) {
  sync(blocks);
  if (blocks == 1) return shared().tally;
  const Tally each = lane_index() < blocks ? *in_cluster_block(&shared().tally, lane_index()) : Tally{};
  const int warp = threadIdx.x / 32, block = warp & (blocks - 1), count = __shfl_sync(ALL_LANES, each.listed, block);
  const Prefix listed = prefix_at(each.listed, block);
  if (listed.total <= LIST) {
    const float* values = in_cluster_block(shared().values, block);
    const int first = 32 * over_power_of_two(warp, blocks) + lane_index(), step = over_power_of_two(blockDim.x, blocks);
#pragma unroll 1
    for (int i = first; i < count; i += 4 * step) {
      float fetched[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) fetched[j] = values[min(i + j * step, count - 1)];
#pragma unroll
      for (int j = 0; j < 4; ++j) pool[listed.before + min(i + j * step, count - 1)] = fetched[j];
    }
  }
  const Tally earlier = lane_index() < blockIdx.y ? each : Tally{};
  if (warp == 0) shared().earlier = {warp_sum(earlier.above), warp_sum(earlier.listed)};
  __syncthreads();
  return {warp_sum(each.above), listed.total};
}

// Gives `range` the counts of its sweep, and says whether it holds the cut-off and is narrow enough. If it does not
// hold it, it becomes the range of all scores.
DEVICE bool prove(Range& range, bool guessed, const Part& part, int topk) {
  clear_bins();
  const Tally tally = pool_lists(part.list, part.blocks);
  range.above = tally.above, range.inside = tally.listed;
  const bool holds_cutoff = !guessed || (range.above < topk && topk <= range.above + range.inside);
  if (!holds_cutoff) range = {};
  return holds_cutoff && (range.inside <= LIST || range.low == range.high);
}

// Adds them to `shared().earlier.above`, which is then where the block's own begin in the result.
DEVICE void count_earlier_winners(const float* pool, float cutoff) {
  int winners = 0;
  visit({pool, shared().earlier.listed}, [&](int, float value) { winners += value >= cutoff; });
  winners = warp_sum(winners);
  if (lane_index() == 0) atomicAdd(&shared().earlier.above, winners);
}

// How far the usual way got. A range is proven once its sweep's marks and list can stand.
struct Progress {
  Range range;
  bool sampled, proven;
};

// Sets the bits of the row's best `topk` that lie in the block's part, or says how far it got.
template <bool HELD> DEVICE bool mark_quickly(const Part& part, int topk, Progress& progress) {
  const Sample sample = HELD ? Sample{1, topk, topk + STALE_SCORES} : choose_sample(part.row.count, topk);
  if (threadIdx.x == 0) shared().tally = {};
  const int first = warp_index() * SPAN;
  const bool loaded = first * sample.stride < part.row.count;
  follow_previous_kernel();
  STAMP(1);
  if (!HELD && part.row.count > held_scores() * sample.stride) return false;
  Span span;
  if (loaded) span.load(part.row, first, sample.stride);
  const Ruler ruler = count_spans(span, loaded, HELD ? 1 : SAMPLE_STRETCH);
  if (!HELD) span.load(part.own, first);
  Range range = ruler.ordinals(find_bins(sample.first_rank, sample.last_rank, 1));
  STAMP(2);
  if (range.inside > sample.most_inside()) return false;
  sweep<HELD>(span, part.own, range, Marking::ABOVE_AND_LIST);
  STAMP(3);
  const bool proven = prove(range, true, part, topk);
  STAMP(4);
  if (proven && range.inside <= LIST && range.above + range.inside > topk)
    range = find_in_list(range, {part.list, range.inside}, topk);
  progress = {range, true, proven};
  if (!proven || range.above + range.inside > topk) return false;
  STAMP(5);
  const float cutoff = from_ordinal(range.low);
  mark_listed(cutoff);
  if (part.blocks > 1) count_earlier_winners(part.list, cutoff);
  return true;
}

// Does the rest, whatever the scores are.
DEVICE void mark_surely(const Part& part, int topk, Progress progress) {
  Range range = progress.range;
  Sample sample = choose_sample(part.row.count, topk);
  for (; !progress.proven; progress.sampled = true) {
    sync(part.blocks);
    if (threadIdx.x == 0) shared().tally = {};
    if (progress.sampled || sample.stride == 1) sample = {1, topk, topk};
    range = narrow(range, part.own, sample.stride, part.blocks, sample.first_rank, sample.last_rank, sample.most_inside());
    if (sample.stride == 1 && range.inside > LIST) break;
    sweep_again(part.own, range, Marking::ABOVE_AND_LIST);
    progress.proven = prove(range, sample.stride > 1, part, topk);
  }
  if (range.inside <= LIST && range.above + range.inside > topk && range.low != range.high)
    range = narrow(range, {part.list, range.inside}, 1, 1, topk, topk, 0);
  if (range.above + range.inside <= topk) mark_listed(from_ordinal(range.low));
  else if (range.inside <= FEW) mark_listed_with_ties(from_ordinal(range.low), topk - range.above, part.blocks);
  else mark_with_ties(part.own, range.low, topk - range.above, part.blocks);
}

// Writes `value(i)` to the places from `first` to `stop` of the block's row of the result.
template <class Value> DEVICE void write_places(const Arguments& args, int first, int stop, Value value) {
  int* out = args.out + own_row() * args.out_row_stride + first * args.out_column_stride;
  const int count = stop - first;
  if (args.out_column_stride == 1 && (reinterpret_cast<uint64_t>(out) | 4 * count) % 16 == 0) {
#pragma unroll 1
    for (int i = 4 * threadIdx.x; i < count; i += 4 * blockDim.x)
      *reinterpret_cast<int4*>(out + i) = {value(i), value(i + 1), value(i + 2), value(i + 3)};
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) out[i * args.out_column_stride] = value(i);
  }
}

// Writes the `count` listed columns' positions out or, if a window follows, with their scores before it.
DEVICE void write_listed(const Arguments& args, const Part& part, int count, Prefix kept) {
  float* carried_scores = args.scores + own_row() * args.score_stride - args.depth;
  int* carried_positions = reinterpret_cast<int*>(carried_scores) - args.depth;
  const auto position = [&](int i) {
    const int column = part.start + shared().columns[i];
    return column < part.carried ? carried_positions[column] : args.first_key + column - part.carried;
  };
  if (part.in_last_window) {
    if (part.blocks > 1) arrive_in_cluster();
    if (part.carried) write_places(args, kept.before, kept.before + count, position);
    else write_places(args, kept.before, kept.before + count, [&](int i) { return part.start + shared().columns[i]; });
    if (kept.total < args.topk && blockIdx.y == 0) write_places(args, kept.total, args.topk, [](int) { return -1; });
    if (part.blocks > 1) wait_in_cluster();  // no block may leave while another reads its memory
    STAMP(7);
    return;
  }
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    part.list[i] = part.own.values[shared().columns[i]], shared().columns[i] = position(i);
  sync(part.blocks);  // nor overwrite what is carried
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x)
    carried_positions[kept.before + i] = shared().columns[i], carried_scores[kept.before + i] = part.list[i];
#pragma unroll 1
  for (int i = kept.total + threadIdx.x; i < args.depth && blockIdx.y == 0; i += blockDim.x)
    carried_scores[i] = __int_as_float(NOT_A_NUMBER);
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
  STAMP(6);
  write_listed(args, part, count, {part.blocks > 1 ? shared().earlier.above : 0, args.topk});
}

}  // namespace selection

KERNEL(1024) select_best(const __grid_constant__ selection::Arguments args) {
  using namespace selection;
  STAMP(0);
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
