// Finds the pages that decodes share, and deals the work out to the blocks of decode.cuh.
//
// The rows are sorted by their lists of pages, as words in a dictionary, so those that begin alike become adjacent. A
// segment is a run of steps that some adjacent rows share: a node of their prefix tree. Each block's jobs are an equal
// share of the segments' cost.

#pragma once

#include "include/ptx/dependent_launch.cuh"
#include "include/ptx/thread.cuh"
#include "include/shared_size.cuh"
#include "include/warps.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"

namespace scoring {

constexpr int TILE_VECTORS = 64, TILE_TOKENS = TILE_VECTORS / HEADS, HELD_TOKENS = HELD_VECTORS / HEADS;

// More rows than a block holds take several passes over the keys, with as many rows in each.
DEVICE int passes(int rows) { return ceil_div(rows, HELD_TOKENS); }
DEVICE int pass_rows(int rows) { return ceil_div(rows, passes(rows)); }

// A segment, and a block's turns of it. A turn is one step of one pass.
struct alignas(16) Job {
  int first, rows;   // in the sorted order
  int request, end;  // of its last row, which sees the most keys, and whose pages serve them all
  int first_step, steps;
  int first_turn, stop_turn;
  int next;  // the block's following job, or 0
};
static_assert(sizeof(Job) == 4 * JOB_WORDS);

// `args.jobs` holds each block's first job, a place for each segment, the sorted rows, and their matches.
DEVICE Job* listed_jobs(const Arguments& args) { return reinterpret_cast<Job*>(args.jobs); }
DEVICE int* sorted_rows(const Arguments& args) { return args.jobs + JOB_WORDS * (args.blocks + 2 * args.rows); }

namespace jobs {

// A step takes as long as reading its keys, or as taking them in and scoring its tiles. A job first waits for memory.
constexpr int READ_COST = 22, TAKE_COST = 4, TILE_COST = 7, START_COST = 26;
constexpr int COMPARED_AT_ONCE = 16;  // pages, for a lane

struct Segment {
  int first, rows, first_step, steps, turn_cost, cost_before;
};

struct Shared {
  Segment segments[2 * MOST_DECODES];
  int rows[MOST_DECODES], steps[MOST_DECODES];
  int common[MOST_DECODES + 1];  // steps that a row shares with the one before it
  int warp_sums[32];
  int rank, match, ticket;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// A match is twice the number of pages that two rows begin with, plus one unless they are all of either's.
// Among the rows that sort before a row, its neighbour's is the largest.
constexpr int NO_MATCH = 1;

// The first of `count` places at which two lists differ, or `count`.
DEVICE int first_difference(const int* one, const int* other, int count) {
#pragma unroll 1
  for (int first = 0; first < count; first += 32 * COMPARED_AT_ONCE) {
    int found = count;
#pragma unroll
    for (int i = 0; i < COMPARED_AT_ONCE; ++i) {
      const int place = min(first + 32 * i + lane_index(), count - 1);
      found = min(found, one[place] != other[place] ? place : count);
    }
    found = __reduce_min_sync(ALL_LANES, found);
    if (found < count) return found;
  }
  return count;
}

// Puts the block's row in its place. A thread compares it with one other row, and its warp helps if they begin alike.
DEVICE void rank_row(const Arguments& args) {
  const int row = blockIdx.x, other = lane_index() * (MOST_DECODES / 32) + warp_index();
  const int end = scored_keys(args, row), other_end = scored_keys(args, other);
  const int request = args.request_ids[row], other_request = args.request_ids[min(other, args.rows - 1)];
  const int* pages = args.block_table + request * args.table_width;
  const int* other_pages = args.block_table + other_request * args.table_width;
  const int count = ceil_div(min(end, other_end), args.page_keys);
  int alike = count && pages[0] != other_pages[0] ? 0 : count;
  for (uint32_t left = __ballot_sync(ALL_LANES, alike && request != other_request); left; left &= left - 1) {
    const int lane = __ffs(left) - 1;
    const int* theirs = args.block_table + __shfl_sync(ALL_LANES, other_request, lane) * args.table_width;
    const int found = first_difference(pages, theirs, __shfl_sync(ALL_LANES, count, lane));
    if (lane == lane_index()) alike = found;
  }
  const bool differ = alike < count;
  const bool earlier =
      differ ? other_pages[alike] < pages[alike] : other_end < end || (other_end == end && other < row);
  if (earlier && other < args.rows) atomicAdd(&shared().rank, 1), atomicMax(&shared().match, 2 * alike + differ);
  __syncthreads();
  if (threadIdx.x == 0) {
    int* sorted = sorted_rows(args);
    sorted[shared().rank] = row, sorted[args.rows + shared().rank] = shared().match;
    __threadfence();
    shared().ticket = atomicAdd(args.tickets, 1);
    __threadfence();
  }
  __syncthreads();
}

// Without the block table, only a request's own rows are known to share its pages.
DEVICE int match_in_given_order(const Arguments& args, int row) {
  const bool follows = row && args.request_ids[row - 1] == args.request_ids[row];
  return follows && scored_keys(args, row - 1) <= scored_keys(args, row) ? 0 : NO_MATCH;
}

DEVICE int scoring_cost(int rows) { return TAKE_COST + TILE_COST * ceil_div(pass_rows(rows), TILE_TOKENS); }
DEVICE int turns(const Segment& segment) { return segment.steps > 0 ? segment.steps * passes(segment.rows) : 0; }
DEVICE int cost(const Segment& segment) {
  return segment.steps > 0 ? START_COST + turns(segment) * segment.turn_cost : 0;
}

DEVICE int sum_in_block(int value) {
  const int total = prefix_in_block(value, shared().warp_sums).total;
  __syncthreads();
  return total;
}

// Blocks that mostly score leave their share of the memory's bandwidth to those that mostly read.
DEVICE void cost_turns(Segment (&own)[2]) {
  int reading = 0, working = 0;
#pragma unroll
  for (Segment& segment : own) {
    segment.turn_cost = segment.steps > 0 ? scoring_cost(segment.rows) : 0;
    reading += turns(segment) * READ_COST, working += turns(segment) * max(segment.turn_cost, READ_COST);
  }
  const int read_cost = READ_COST * int64_t(sum_in_block(reading)) / max(sum_in_block(working), 1);
#pragma unroll
  for (Segment& segment : own) segment.turn_cost = max(segment.turn_cost, read_cost);
}

// The steps at which row `place` and the one before it part, unless an earlier pair of the same rows parts there too.
DEVICE Segment shared_segment(int place) {
  const int* common = shared().common;
  const int depth = common[place];
  if (!depth) return {};
  int first = place - 1, stop = place + 1;
  while (common[first] > depth) --first;
  if (common[first] == depth) return {};
  while (common[stop] >= depth) ++stop;
  const int first_step = max(common[first], common[stop]);
  return {first, stop - first, first_step, depth - first_step};
}

struct Totals {
  int segments, cost;
};

DEVICE Totals list_segments(const Arguments& args) {
  const int place = threadIdx.x;
  Segment own[2] = {};
  if (place < args.rows) {
    const int first_step = max(shared().common[place], shared().common[place + 1]);
    own[0] = shared_segment(place), own[1] = {place, 1, first_step, shared().steps[place] - first_step};
  }
  cost_turns(own);
  Prefix costs = prefix_in_block(cost(own[0]) + cost(own[1]), shared().warp_sums);
  __syncthreads();
  Prefix places = prefix_in_block((own[0].steps > 0) + (own[1].steps > 0), shared().warp_sums);
#pragma unroll
  for (Segment& segment : own) {
    segment.cost_before = costs.before, costs.before += cost(segment);
    if (segment.steps > 0) shared().segments[places.before++] = segment;
  }
  __syncthreads();
  return {places.total, costs.total};
}

DEVICE int turns_before(const Segment& segment, int spent) {
  return min(max(spent - segment.cost_before - START_COST, 0) / segment.turn_cost, turns(segment));
}

DEVICE void deal(const Arguments& args, int block, int segments, int total) {
  const int from = int64_t(total) * block / args.blocks, to = int64_t(total) * (block + 1) / args.blocks;
  int index = 0;
  for (int stride = MOST_DECODES; stride; stride /= 2)
    if (index + stride < segments && shared().segments[index + stride].cost_before <= from) index += stride;
  Job* last = nullptr;
  for (; index < segments && shared().segments[index].cost_before < to; ++index) {
    const Segment segment = shared().segments[index];
    const int first_turn = turns_before(segment, from), stop_turn = turns_before(segment, to);
    if (first_turn == stop_turn) continue;
    // A segment starts in one block's share alone, so its place is free.
    const int place = last ? args.blocks + index : block, row = shared().rows[segment.first + segment.rows - 1];
    if (last) last->next = place;
    last = listed_jobs(args) + place;
    *last = {segment.first,
             segment.rows,
             args.request_ids[row],
             scored_keys(args, row),
             segment.first_step,
             segment.steps,
             first_turn,
             stop_turn,
             0};
  }
  if (!last) listed_jobs(args)[block] = {};
}

}  // namespace jobs
}  // namespace scoring

EXPORT_SHARED_SIZE(list_jobs, scoring::jobs::Shared);

// With a block for each row, it sorts them, and the last block to finish goes on. With one block, it keeps their order.
KERNEL(scoring::MOST_DECODES) list_jobs(const scoring::Arguments args) {
  using namespace scoring;
  using namespace jobs;
  if (threadIdx.x == 0) shared().rank = 0, shared().match = NO_MATCH, shared().common[args.rows] = 0;
  pdl_wait_and_trigger();
  __syncthreads();
  const bool sorts = gridDim.x > 1;
  if (sorts) {
    rank_row(args);
    if (shared().ticket != args.rows - 1) return;
    if (threadIdx.x == 0) *args.tickets = 0;
  }
  const int place = threadIdx.x;
  int match = NO_MATCH;
  if (place < args.rows) {
    volatile int* sorted = sorted_rows(args);
    if (!sorts) sorted[place] = place;
    match = sorts ? sorted[args.rows + place] : match_in_given_order(args, place);
    const int row = shared().rows[place] = sorted[place];
    shared().steps[place] = ceil_div(scored_keys(args, row), args.step_keys);
  }
  __syncthreads();
  if (place < args.rows)
    shared().common[place] = match % 2 ? match / 2 * args.page_keys / args.step_keys : shared().steps[place - 1];
  __syncthreads();
  const Totals totals = list_segments(args);
  for (int block = place; block < args.blocks; block += MOST_DECODES) deal(args, block, totals.segments, totals.cost);
}
