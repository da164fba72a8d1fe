// Scores decodes, whose time goes mostly on reading keys. It gives general.cuh's bits.
//
// Each block works through its list from jobs.cuh, and holds the queries of the rows that share a job's keys. Each warp
// streams 32 keys at a time through a ring of its own, and reads each query's weights once for them all. The keys are
// the first that the L2 cache evicts, which leaves it to the scores.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/dependent_launch.cuh"
#include "include/ptx/numbers.cuh"
#include "include/ptx/thread.cuh"
#include "include/ptx/wgmma.cuh"
#include "include/shared_size.cuh"
#include "include/warps.cuh"
#include "scoring/jobs.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"

namespace scoring::decode {

constexpr int MOST_WARPS = MOST_DECODE_THREADS / 32;
constexpr int DEPTH = 2;          // of a warp's ring; a deeper one only lengthens the memory's queues
constexpr int LAUNCH_KEYS = 768;  // selection takes as long to start as a block takes for these
static_assert(WARP_KEYS == 2 * PAGE_RUN && PAGE_RUN == 16, "a run is a warp's part of a matrix");

struct alignas(16) Token {
  float* scores;
  int end;
};

struct Shared {
  uint8_t queries[HELD_VECTORS * DIM];
  uint8_t keys[MOST_WARPS][DEPTH][WARP_KEYS * DIM];
  float scales[MOST_WARPS][DEPTH][WARP_KEYS];
  float weights[HELD_VECTORS];
  Token tokens[HELD_TOKENS];
  Mbarrier filled[MOST_WARPS][DEPTH];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// Lane i has `listed` the i-th row. The columns are dealt so that lane i of each four receives the products of chain i:
// the even or the odd of 32 heads, as general/scorer.cuh adds them up.
DEVICE void fetch_queries(const Arguments& args, int listed, int count) {
  const int chunk = lane_index() % 8;
#pragma unroll 1
  for (int first = 4 * warp_index(); first < ceil_div(count, TILE_TOKENS) * TILE_VECTORS; first += blockDim.x / 8) {
    const uint32_t vector = first + lane_index() / 8, own = vector % TILE_VECTORS, tile = vector - own;
    const uint32_t chain = own / 32 * 2 + own % 2, link = own % 32 / 2, column = link / 2 * 8 + chain * 2 + link % 2;
    const uint32_t source = __shfl_sync(ALL_LANES, listed, vector / HEADS) * HEADS + vector % HEADS;
    cp_async_16(shared().queries + (tile + column) * DIM + 16 * (chunk ^ column % 8),
                args.q + source * DIM + 16 * chunk);
    if (chunk == 0) cp_async_4(&shared().weights[tile + link / 4 * 16 + 4 * chain + link % 4], args.weights + source);
  }
  if (threadIdx.x < HELD_TOKENS)
    shared().tokens[threadIdx.x] = {args.out + listed * args.out_stride,
                                    threadIdx.x < count ? scored_keys(args, listed) : 0};
}

struct Place {
  uint32_t page, offset;
};

// Lanes `owner` and the next know where the two runs of the warp's keys are.
DEVICE void fetch_keys(const Arguments& args, Place place, int owner, int warp, int stage) {
  Mbarrier& filled = shared().filled[warp][stage];
  Place runs[2];
#pragma unroll
  for (int run = 0; run < 2; ++run)
    runs[run] = {__shfl_sync(ALL_LANES, place.page, owner + run), __shfl_sync(ALL_LANES, place.offset, owner + run)};
  if (!elect_one()) return;
  filled.arrive_expect_tx(WARP_KEYS * (DIM + 4));
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const auto [page, offset] = runs[run];
    cp_async_box_evict_first(shared().keys[warp][stage] + run * PAGE_RUN * DIM, args.key_map, page, offset, filled);
    cp_async_bulk_evict_first(shared().scales[warp][stage] + run * PAGE_RUN,
                              args.scales + page * args.scale_page_stride + offset, PAGE_RUN * 4, filled);
  }
}

// A warp's keys. A lane ends with the scores of OWN of them, a run apart.
struct Keys {
  static constexpr int OWN = TILE_TOKENS;
  uint32_t matrices[2][4][4];
  float scales[OWN];

  static DEVICE int first_own() { return lane_index() / 4 + lane_index() % (4 / OWN) * 8; }

  DEVICE void take(int warp, int stage) {
    const int lane = lane_index();
    const uint8_t* row = shared().keys[warp][stage] + lane % 16 * DIM;
#pragma unroll
    for (int i = 0; i < OWN; ++i) scales[i] = shared().scales[warp][stage][first_own() + i * PAGE_RUN];
#pragma unroll
    for (int matrix = 0; matrix < 2; ++matrix)
#pragma unroll
      for (int step = 0; step < 4; ++step)
        ldmatrix_x4(matrices[matrix][step], row + matrix * PAGE_RUN * DIM + 16 * ((2 * step + lane / 16) ^ lane % 8));
  }
};

// Of two lanes `distance` apart, the lower returns the sum of their `low`, and the upper that of their `high`.
DEVICE float sum_in_pair(float low, float high, int distance) {
  const bool upper = lane_index() & distance;
  return (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, distance);
}

// Scores a warp's keys, of which the lane writes those from `key` on, against a tile of the queries.
DEVICE void score_tile(const Keys& keys, int key, int to_sample, int tile) {
  const uint8_t* columns = shared().queries + tile * TILE_VECTORS * DIM;
  alignas(16) float weights[16];
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    *reinterpret_cast<float4*>(weights + i) =
        *reinterpret_cast<const float4*>(&shared().weights[tile * TILE_VECTORS + 4 * i + lane_index() % 4 * 4]);
  const Token token = shared().tokens[tile * TILE_TOKENS + lane_index() / 2 % TILE_TOKENS];
  float sums[2];
#pragma unroll
  for (int matrix = 0; matrix < 2; ++matrix) {
    float products[32], chains[2] = {};
    wgmma_claim(products, matrix);
    wgmma_async(products, keys.matrices[matrix], columns);
    wgmma_wait<0>(products);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      chains[i % 2] = fmaf(relu(products[i / 4 * 4 + i % 2 * 2 + i / 2 % 2]), weights[i / 2], chains[i % 2]);
    sums[matrix] = sum_in_pair(chains[0], chains[1], 1);
  }
  if (Keys::OWN == 1) sums[0] = sum_in_pair(sums[0], sums[1], 2);
  float* out = opaque(token.scores + key);
#pragma unroll
  for (int i = 0; i < Keys::OWN; ++i) {
    const bool seen = key + i * PAGE_RUN < token.end;
    store_if(seen, out + i * PAGE_RUN, sums[i] * keys.scales[i]);
    store_if(seen && to_sample, out + to_sample + i * PAGE_RUN / SAMPLE_STRIDE, sums[i] * keys.scales[i]);
  }
}

// Takes `job.steps` of keys past `count` rows. The ring has taken `turns` steps before.
DEVICE void score_rows(const Arguments& args, const Job& job, const int* rows, int count, uint32_t turns,
                       bool is_last) {
  constexpr int KNOWN_STEPS = 16;
  const int warp = warp_index(), lane = lane_index(), first_key = job.first_step * args.step_keys + warp * WARP_KEYS;
  const int* table = args.block_table + job.request * args.table_width;
  // Each lane looks up the page of one run in 32, well before it is fetched. Past the row's end, it takes the last
  // keys.
  int next_page;
  uint32_t next_offset;
  const auto look_up = [&](int step) {
    const int key =
        min(first_key + (step + lane / 2) * args.step_keys + lane % 2 * PAGE_RUN, (job.end - 1) & -PAGE_RUN);
    const uint32_t position = args.first_key + key;
    next_page = table[position / args.page_keys], next_offset = position % args.page_keys;
  };
  look_up(0);
  Place place;
  const auto fetch = [&](uint32_t step) {
    if (step % KNOWN_STEPS == 0) place = {uint32_t(min(max(next_page, 0), args.pages - 1)), next_offset};
    if (step % KNOWN_STEPS == KNOWN_STEPS / 2) look_up(step + KNOWN_STEPS / 2);
    __syncwarp();
    if (step < job.steps) fetch_keys(args, place, step % KNOWN_STEPS * 2, warp, (turns + step) % DEPTH);
  };
  const int listed = rows[min(lane, count - 1)];
  fetch(0);
  __syncthreads();
  fetch_queries(args, listed, count);
#pragma unroll
  for (int step = 1; step < DEPTH; ++step) fetch(step);
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < job.steps; ++step) {
    const int stage = (turns + step) % DEPTH;
    shared().filled[warp][stage].wait((turns + step) / DEPTH % 2);
    Keys keys;
    keys.take(warp, stage);
    const int key = first_key + step * args.step_keys + Keys::first_own(), to_sample = distance_to_sample(args, key);
    score_tile(keys, key, to_sample, 0);
    fetch(step + DEPTH);  // no sooner: a copy can overtake reads whose results have not been used
    if (is_last && (job.steps - step) * args.step_keys <= LAUNCH_KEYS) pdl_trigger();
#pragma unroll 1
    for (int tile = 1; tile * TILE_TOKENS < count; ++tile) score_tile(keys, key, to_sample, tile);
  }
}

}  // namespace scoring::decode

EXPORT_SHARED_SIZE(score_decodes, scoring::decode::Shared);

// It takes pages of a multiple of PAGE_RUN that start on 16 bytes. Its registers leave room for a block of selection.
KERNEL_WITHIN(128) score_decodes(const __grid_constant__ scoring::Arguments args) {
  using namespace scoring;
  using namespace decode;
  if (lane_index() < DEPTH) shared().filled[threadIdx.x / 32][lane_index()].init(1);
  if (threadIdx.x == 0) prefetch_map(args.key_map);
  fence_proxy_async();
  pdl_wait();
  prefetch_table(args);
  if (threadIdx.x < 32 && 32 * threadIdx.x < args.rows) prefetch_l2(sorted_rows(args) + 32 * threadIdx.x);
  uint32_t turns = 0;
  int place = blockIdx.x;
#pragma unroll 1
  do {
    const Job job = listed_jobs(args)[place];
    const int stop_turn = uniform(job.stop_turn);
    place = uniform(job.next);
#pragma unroll 1
    for (int turn = uniform(job.first_turn); turn < stop_turn;) {
      const bool one_pass = job.rows <= HELD_TOKENS;  // which spares the divisions
      const int pass = one_pass ? 0 : turn / job.steps, each = one_pass ? job.rows : pass_rows(job.rows);
      const int skipped = turn - pass * job.steps;
      Job own = job;
      own.first_step += skipped, own.steps = uniform(min(job.steps - skipped, stop_turn - turn));
      turn += own.steps;
      score_rows(args, own, sorted_rows(args) + job.first + pass * each, uniform(min(each, job.rows - pass * each)),
                 turns, !place && turn == stop_turn);
      turns += own.steps;
    }
  } while (place);
}
