// The exact top k of each row, in order of position.
//
// A block, or a cluster of them, takes a row. Histograms narrow down a range of scores that holds the cut-off; a long
// row guesses it from a sample. One sweep then sets a bit for each score above the range and lists those within it. Its
// counts prove the guess, or send the row back to histograms of every score. The list's winners get their bits, and
// the bits are written out in order. Atomics only count, so the result does not depend on their timing.

namespace selection {

constexpr int BIN_BITS = 11, BINS = 1 << BIN_BITS;
constexpr int PIECE = 8;  // adjacent scores in a sample: one sector of memory
constexpr int MOST_SAMPLE_STRIDE = 16, LEAST_SAMPLE_RANK = 32, MOST_SAMPLES_PER_THREAD = 16;
constexpr float SAMPLE_DEVIATIONS = 4;
constexpr int INFINITE = 0x7F800000, NOT_A_NUMBER = 0x7FC00000;

struct Arguments {
  float* scores;  // where there are several windows, `depth` positions and `depth` scores precede each row
  const int* visible;
  int* out;
  int64_t score_stride, out_row_stride, out_column_stride;
  int first_key, stop_key, topk, depth, bitmap_words;
};

struct Tally {
  int above, listed;
};

// A bitmap follows it and, in a cluster, room for every block's list together.
struct alignas(16) Shared {
  int bins[BINS + 4];  // scores out of range are counted past the end, which spares a branch
  float values[LIST];
  int columns[LIST];
  int warp_sums[32];
  int top_bin, bottom_bin, above_top, through_bottom;
  Tally tally;
  int tied, kept;
};
static_assert(sizeof(Shared) <= SELECTION_SHARED_BYTES, "the launch must give this much");
static_assert(SPAN == 32 * 16, "a lane marks 16 scores at once");

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }
DEVICE uint32_t* bitmap() { return reinterpret_cast<uint32_t*>(&shared() + 1); }

// Consecutive floats get consecutive integers, and both zeros get 0. NaN lies beyond the infinities.
DEVICE int to_ordinal(float value) {
  const int bits = __float_as_int(value);
  return bits < 0 ? 0x80000000u - bits : bits;
}

DEVICE float from_ordinal(int ordinal) { return __int_as_float(ordinal < 0 ? -ordinal | 0x80000000 : ordinal); }

// The ordinals from `low` to `high`, with how many scores lie above and inside them.
struct Range {
  int low = -INFINITE, high = INFINITE, above = 0, inside = 0;
};

// Scores that start on 16 bytes, and may be read up to the next 16.
struct Scores {
  const float* values;
  int count;
};

DEVICE void sync(int blocks) {
  if (blocks > 1) sync_cluster();
  else __syncthreads();
}

// A barrier must come between two calls.
DEVICE Prefix prefix_in_block(int value) {
  const int through = sum_through_lane(value), warp = threadIdx.x / 32;
  if (lane_index() == 31) shared().warp_sums[warp] = through;
  __syncthreads();
  const Prefix warps = prefix_at(lane_index() < blockDim.x / 32 ? shared().warp_sums[lane_index()] : 0, warp);
  return {warps.before + through - value, warps.total};
}

DEVICE Prefix prefix_in_cluster(int& mailbox, int value, int blocks) {
  if (blocks == 1) return {0, value};
  if (threadIdx.x == 0) mailbox = value;
  sync_cluster();
  return prefix_at(lane_index() < blocks ? *in_cluster_block(&mailbox, lane_index()) : 0, blockIdx.y);
}

DEVICE void count_into_bins(Scores scores, int stride, int low, uint32_t width, int shift) {
  const int step = blockDim.x * 4 * stride;
#pragma unroll 1
  for (int first = threadIdx.x / 2 * PIECE * stride + threadIdx.x % 2 * 4; first < scores.count; first += 4 * step) {
    float4 fours[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i * step < scores.count)
        fours[i] = *reinterpret_cast<const float4*>(scores.values + first + i * step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int left = scores.count - first - i * step;
      if (left <= 0) break;
      const float values[4] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t offset = uint32_t(to_ordinal(values[j])) - low;
        atomicAdd(&shared().bins[j < left && offset <= width ? offset >> shift : BINS], 1);
      }
    }
  }
}

DEVICE int4 four_bins(int first, int blocks) {
  const int4* own = reinterpret_cast<const int4*>(shared().bins + first);
  if (blocks == 1) return *own;
  int4 sum = {};
#pragma unroll 1
  for (int block = 0; block < blocks; block += 2) {
    const int4 a = *in_cluster_block(own, block), b = *in_cluster_block(own, block + 1);
    sum = {sum.x + a.x + b.x, sum.y + a.y + b.y, sum.z + a.z + b.z, sum.w + a.w + b.w};
  }
  return sum;
}

// Narrows `range` around two ranks, counted from 1 at the best, among one piece in `stride` of the blocks' scores.
// It stops once `enough` or fewer are inside, or nothing more can be gained. One copy of the code serves every use,
// since in decode fetching instructions is much of the time.
DEVICE_CALL Range narrow(Range range, Scores scores, int stride, int blocks, int first_rank, int last_rank,
                         int enough) {
  while (true) {
    const uint32_t width = uint32_t(range.high) - range.low;
    const int shift = max(32 - __clz(width) - BIN_BITS, 0);
    for (int bin = 4 * threadIdx.x; bin < BINS; bin += 4 * blockDim.x)
      *reinterpret_cast<int4*>(shared().bins + bin) = {};
    __syncthreads();
    count_into_bins(scores, stride, range.low, width, shift);
    sync(blocks);

    const int own_bins = max(over_power_of_two(BINS, blockDim.x), 4), own_stop = BINS - threadIdx.x * own_bins;
    const int own_first = max(own_stop - own_bins, 0);
    int own = 0;
#pragma unroll 1
    for (int bin = own_stop - 4; bin >= own_first; bin -= 4) {
      const int4 counts = four_bins(bin, blocks);
      own += counts.x + counts.y + counts.z + counts.w;
    }
    const Prefix prefix = prefix_in_block(own);
    const int first = min(first_rank - range.above, prefix.total), last = min(last_rank - range.above, prefix.total);
    if (prefix.before < last && prefix.before + own >= first) {
      int before = prefix.before;
#pragma unroll 1
      for (int bin = own_stop - 4; bin >= own_first; bin -= 4) {
        const int4 four = four_bins(bin, blocks);
        const int counts[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 3; i >= 0; before += counts[i--]) {
          const int through = before + counts[i];
          if (before < first && first <= through) shared().top_bin = bin + i, shared().above_top = before;
          if (before < last && last <= through) shared().bottom_bin = bin + i, shared().through_bottom = through;
        }
      }
    }
    sync(blocks);
    if (prefix.total == 0) return {range.low, range.high, range.above, 0};

    const uint32_t top = shared().top_bin, bottom = shared().bottom_bin;
    range = {int(range.low + (bottom << shift)), int(range.low + min(width, (top << shift) + ((1u << shift) - 1))),
             range.above + shared().above_top, shared().through_bottom - shared().above_top};
    const bool all_win = first_rank == last_rank && range.above + range.inside <= last_rank;
    if (range.inside <= enough || all_win || shift == 0 || top - bottom > BINS / 4) return range;
  }
}

enum class Marking { ABOVE_AND_LIST, INSIDE, ADD_ABOVE };

DEVICE_CALL void mark(Scores scores, int low_ordinal, int high_ordinal, Marking marking) {
  const float low = from_ordinal(low_ordinal), high = from_ordinal(high_ordinal);
  const int lane = lane_index();
  int above_count = 0;
#pragma unroll 1
  for (int span = threadIdx.x / 32 * SPAN; span < scores.count; span += blockDim.x / 32 * SPAN) {
    const int first = span + 4 * lane;
    float4 fours[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + 128 * i < scores.count) fours[i] = *reinterpret_cast<const float4*>(scores.values + first + 128 * i);
    // The flags are summed into the mantissas of 2^23, since the integer unit is half as fast, and busy comparing.
    float above_flags = 1 << 23, reached_flags = 1 << 23;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float values[4] = {fours[i].x, fours[i].y, fours[i].z, fours[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        above_flags = fmaf(float(values[j] > high), float(1 << (4 * i + j)), above_flags);
        reached_flags = fmaf(float(values[j] >= low), float(1 << (4 * i + j)), reached_flags);
      }
    }
    const uint32_t left = max(scores.count - first, 0);
    const uint32_t real = (1u << min(left / 128 * 4 + min(left % 128, 4u), 16u)) - 1;
    const uint32_t above = __float_as_int(above_flags) & real;
    uint32_t inside = __float_as_int(reached_flags) & real & ~above;

    // Two lanes hold the halves of four bytes, and write two each.
    const uint32_t own = marking == Marking::INSIDE ? inside : above, other = __shfl_xor_sync(ALL_LANES, own, 1);
    const uint32_t lower = lane % 2 ? other >> 8 : own, upper = lane % 2 ? own >> 8 : other;
    uint8_t* bytes = reinterpret_cast<uint8_t*>(bitmap()) + span / 8 + lane % 2 * 32 + lane / 2;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t earlier = marking == Marking::ADD_ABOVE ? bytes[16 * i] : 0;
      bytes[16 * i] = earlier | (lower >> 4 * i & 15) | (upper >> 4 * i & 15) << 4;
    }

    above_count += __popc(above);
    if (marking == Marking::ABOVE_AND_LIST && inside) {
#pragma unroll 1
      for (int slot = atomicAdd(&shared().tally.listed, __popc(inside)); inside && slot < LIST; inside &= inside - 1) {
        const uint32_t bit = __ffs(inside) - 1, column = first + bit / 4 * 128 + bit % 4;
        shared().columns[slot] = column;
        shared().values[slot++] = scores.values[column];
      }
    }
  }
  above_count = warp_sum(above_count);
  if (marking == Marking::ABOVE_AND_LIST && lane == 0) atomicAdd(&shared().tally.above, above_count);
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
    for (int i = first; i < count; i += step) pool[listed.before + i] = values[i];
  }
  return {warp_sum(each.above), listed.total};
}

// A thread's run of the bitmap's words, and where its bits stand among the block's.
struct Bits {
  int first, stop;
  Prefix prefix;
};

DEVICE_CALL Bits rank_bits(int count) {
  const int words = ceil_div(count, 32);
  const int each = over_power_of_two(words + blockDim.x - 1, blockDim.x) | 1;  // odd, to spread over the banks
  const int first = threadIdx.x * each, stop = min(first + each, words);
  __syncthreads();
  int own = 0;
#pragma unroll 1
  for (int word = first; word < stop; ++word) own += __popc(bitmap()[word]);
  return {first, stop, prefix_in_block(own)};
}

// Marks the scores above `cutoff`, and the first `wanted` of the row that equal it.
DEVICE void mark_with_ties(Scores own, int cutoff, int wanted, int blocks) {
  __syncthreads();
  mark(own, cutoff, cutoff, Marking::INSIDE);
  const Bits bits = rank_bits(own.count);
  wanted -= prefix_in_cluster(shared().tied, bits.prefix.total, blocks).before + bits.prefix.before;
#pragma unroll 1
  for (int word = bits.first; word < bits.stop; ++word) {
    uint32_t dropped = bitmap()[word];
#pragma unroll 1
    for (; dropped && wanted > 0; --wanted) dropped &= dropped - 1;
    bitmap()[word] ^= dropped;
  }
  __syncthreads();
  mark(own, cutoff, cutoff, Marking::ADD_ABOVE);
}

// Sets the bits of the row's best `topk` that lie in the block's own part of it.
DEVICE void mark_best(Scores row, Scores own, int topk, int blocks, float* pool) {
  int stride = row.count > LONGEST_UNSAMPLED || blocks > 1 ? min(topk / LEAST_SAMPLE_RANK, MOST_SAMPLE_STRIDE) : 0;
  Range range;
  while (true) {
    if (threadIdx.x == 0) shared().tally = {};
    if (stride > 1) {
      // A small sample is sooner taken whole by every block of a cluster than shared between them.
      const bool whole = row.count <= MOST_SAMPLES_PER_THREAD * stride * blockDim.x;
      const int rank = topk / stride, margin = int(SAMPLE_DEVIATIONS * sqrtf(rank));
      const int enough = LIST * 3 / 4 / stride;
      range = narrow(range, whole ? row : own, stride, whole ? 1 : blocks, rank - margin, rank + margin, enough);
    } else {
      range = narrow(range, own, 1, blocks, topk, topk, LIST);
      if (range.inside > LIST) break;
    }
    mark(own, range.low, range.high, Marking::ABOVE_AND_LIST);
    const Tally tally = pool_lists(pool, blocks);
    range.above = tally.above, range.inside = tally.listed;
    const bool holds_cutoff = stride <= 1 || (range.above < topk && topk <= range.above + range.inside);
    if (holds_cutoff && (range.inside <= LIST || range.low == range.high)) break;
    if (!holds_cutoff) range = {};
    stride = 0;
    sync(blocks);
  }
  if (range.inside <= LIST && range.above + range.inside > topk)
    range = narrow(range, {blocks > 1 ? pool : shared().values, range.inside}, 1, 1, topk, topk, 0);
  if (range.above + range.inside > topk) return mark_with_ties(own, range.low, topk - range.above, blocks);
  const float cutoff = from_ordinal(range.low);
#pragma unroll 1
  for (int i = threadIdx.x; i < shared().tally.listed; i += blockDim.x)
    if (shared().values[i] >= cutoff) atomicOr(&bitmap()[shared().columns[i] / 32], 1u << shared().columns[i] % 32);
}

// Turns the block's bits into `shared().columns`, ascending, and returns how many there are.
DEVICE int list_marked(int count) {
  const Bits bits = rank_bits(count);
  int rank = bits.prefix.before;
#pragma unroll 1
  for (int word = bits.first; word < bits.stop; ++word)
#pragma unroll 1
    for (uint32_t left = bitmap()[word]; left; left &= left - 1) shared().columns[rank++] = 32 * word + __ffs(left) - 1;
  __syncthreads();
  return bits.prefix.total;
}

}  // namespace selection

KERNEL(1024) select_best(const selection::Arguments args) {
  using namespace selection;
  follow_previous_kernel();
  const int64_t row = gridDim.x - 1 - blockIdx.x;  // a prefill's longest rows first
  const int seen = args.visible[row];
  int* out = args.out + row * args.out_row_stride;
  if (seen <= args.topk) {
    if (args.first_key == 0 && blockIdx.y == 0)
      for (int i = threadIdx.x; i < args.topk; i += blockDim.x) out[i * args.out_column_stride] = i < seen ? i : -1;
    return;
  }
  if (seen <= args.first_key) return;

  // The best of the earlier windows stand before this one's scores, as the lower positions that they are.
  float* window = args.scores + row * args.score_stride;
  float* carried_scores = window - args.depth;
  int* carried_positions = reinterpret_cast<int*>(window) - 2 * args.depth;
  const int carried = args.first_key ? args.depth : 0;
  const Scores all = {window - carried, carried + min(seen, args.stop_key) - args.first_key};
  const int blocks = all.count > LONGEST_UNSHARED ? gridDim.y : 1;
  if (blockIdx.y >= blocks) return;
  const int part = over_power_of_two(ceil_div(all.count, SPAN) + blocks - 1, blocks) * SPAN, start = blockIdx.y * part;
  const Scores own = {all.values + start, max(min(all.count - start, part), 0)};

  mark_best(all, own, args.topk, blocks, reinterpret_cast<float*>(bitmap() + args.bitmap_words));
  const int count = list_marked(own.count);
  const Prefix kept = prefix_in_cluster(shared().kept, count, blocks);

  const bool last_window = seen <= args.stop_key;
#pragma unroll 1
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const int column = start + shared().columns[i];
    const int position = column < carried ? carried_positions[column] : args.first_key + column - carried;
    if (last_window) out[(kept.before + i) * args.out_column_stride] = position;
    else shared().columns[i] = position, shared().values[i] = all.values[column];
  }
  if (blocks > 1 || !last_window)
    sync(blocks);  // no block may leave, or overwrite what is carried, while another reads it
  if (!last_window) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x)
      carried_positions[kept.before + i] = shared().columns[i], carried_scores[kept.before + i] = shared().values[i];
  }
  if (blockIdx.y) return;
#pragma unroll 1
  for (int i = kept.total + threadIdx.x; i < (last_window ? args.topk : args.depth); i += blockDim.x) {
    if (last_window) out[i * args.out_column_stride] = -1;
    else carried_scores[i] = __int_as_float(NOT_A_NUMBER);
  }
}
