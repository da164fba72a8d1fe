// A bitmap of a block's selected scores: sweeps set its bits, and it is read out in order.

namespace selection {

enum class Marking { ABOVE_AND_LIST, INSIDE, ADD_ABOVE };

// Lists the scores of a line whose bits are set.
DEVICE void list_scores(Scores scores, int line, uint32_t bits) {
  const float* values = opaque(scores.values + line);
  int slot = atomicAdd(&shared().tally.listed, __popc(bits));
  if (slot + __popc(bits) > LIST) return;  // a list that overflows is not read
#pragma unroll 1
  do {
    const uint32_t bit = 31 - __clz(bits);
    shared().columns[slot] = line + bit;
    copy_4_async(&shared().values[slot++], values + bit);
    bits ^= 1u << bit;
  } while (bits);
}

// `span` holds the warp's first scores already, which are its only ones if the row is HELD.
template <bool HELD> DEVICE void sweep(Span& span, Scores scores, Range range, Marking marking) {
  const float low = from_ordinal(range.low), high = from_ordinal(range.high);
  int above_count = 0;
#pragma unroll 1
  for (int first = warp_index() * SPAN; first < scores.count;) {
    const int line = first + 32 * lane_index();
    const uint32_t real = __funnelshift_lc(ALL_LANES, 0, max(scores.count - line, 0));
    const uint32_t above = span.flags([&](float value) { return value > high; }) & real;
    const uint32_t inside = span.flags([&](float value) { return value >= low; }) & real & ~above;
    first += held_scores();
    if (!HELD && first < scores.count) span.load(scores, first);
    uint32_t& word = bitmap()[uint32_t(line) / 32];
    word = marking == Marking::INSIDE ? inside : marking == Marking::ADD_ABOVE ? word | above : above;
    above_count += __popc(above);
    if (marking == Marking::ABOVE_AND_LIST && inside) list_scores(scores, line, inside);
    if (HELD) break;
  }
  if (marking != Marking::ABOVE_AND_LIST) return;
  above_count = warp_sum(above_count);
  if (lane_index() == 0) atomicAdd(&shared().tally.above, above_count);
  wait_for_copies();
}

DEVICE void sweep_again(Scores scores, Range range, Marking marking) {
  Span span;
  span.load(scores, warp_index() * SPAN);
  sweep<false>(span, scores, range, marking);
}

// A thread's run of the bitmap's words, a multiple of four, and where its bits stand among the block's.
struct Bits {
  int first, stop;
  Prefix prefix;
};

DEVICE Bits rank_bits(int count) {
  const int fours = ceil_div(count, 128), each = over_power_of_two(fours + blockDim.x - 1, blockDim.x);
  const int first = threadIdx.x * each, stop = min(first + each, fours);
  __syncthreads();
  int own = 0;
#pragma unroll 1
  for (int i = first; i < stop; ++i) {
    const int4 words = reinterpret_cast<const int4*>(bitmap())[i];
    own += __popc(words.x) + __popc(words.y) + __popc(words.z) + __popc(words.w);
  }
  return {4 * first, 4 * stop, prefix_in_block(own, shared().warp_sums)};
}

// Marks the scores above `cutoff`, and the first `wanted` of the row that equal it.
DEVICE void mark_with_ties(Scores own, int cutoff, int wanted, int blocks) {
  __syncthreads();
  sweep_again(own, {cutoff, cutoff}, Marking::INSIDE);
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
  sweep_again(own, {cutoff, cutoff}, Marking::ADD_ABOVE);
}

DEVICE void mark(uint32_t column) { atomicOr(&bitmap()[column / 32], 1u << column % 32); }

DEVICE void mark_listed(float cutoff) {
  visit({shared().values, shared().tally.listed}, [&](int i, float value) {
    const int column = shared().columns[i];
    if (value >= cutoff) mark(column);
  });
}

// As `mark_with_ties`, where FEW at most are tied, and all are listed.
DEVICE void mark_listed_with_ties(float cutoff, int wanted, int blocks) {
  int& count = shared().few_count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < shared().tally.listed; i += blockDim.x) {
    if (shared().values[i] > cutoff) mark(shared().columns[i]);
    if (shared().values[i] == cutoff) shared().tied_columns[atomicAdd(&count, 1)] = shared().columns[i];
  }
  __syncthreads();
  wanted -= prefix_in_cluster(shared().tied, count, blocks).before;
  if (threadIdx.x >= count) return;
  const int own = shared().tied_columns[threadIdx.x];
#pragma unroll 1
  for (int i = 0; i < count; ++i) wanted -= shared().tied_columns[i] < own;
  if (wanted > 0) mark(own);
}

// Turns the block's bits into `shared().columns`, ascending, and returns how many there are. A barrier must follow.
// A thread has four cursors under way, since each step waits long on the one before.
DEVICE int list_marked(int count) {
  const Bits bits = rank_bits(count);
  int* next = shared().columns + bits.prefix.before;
#pragma unroll 1
  for (int word = bits.first; word < bits.stop; word += 4) {
    const int4 words = *reinterpret_cast<const int4*>(bitmap() + word);
    uint32_t left[4] = {uint32_t(words.x), uint32_t(words.y), uint32_t(words.z), uint32_t(words.w)};
    int* cursors[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) cursors[i] = next += __popc(left[i]);
#pragma unroll 1
    for (int taken = 1; left[0] | left[1] | left[2] | left[3]; ++taken)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int bit = 31 - __clz(left[i]);
        if (left[i]) cursors[i][-taken] = 32 * (word + i) + bit;
        left[i] &= ~(1u << (bit & 31));
      }
  }
  return bits.prefix.total;
}

// The same for a word a thread, of which so many bits are set that testing each beats searching for them.
DEVICE int list_densely_marked(int count) {
  __syncthreads();
  const int first = 32 * threadIdx.x;
  const uint32_t word = first < count ? bitmap()[threadIdx.x] : 0;
  const Prefix prefix = prefix_in_block(__popc(word), shared().warp_sums);
  if (!word) return prefix.total;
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
