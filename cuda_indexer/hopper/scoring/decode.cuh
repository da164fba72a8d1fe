// Scores decodes, whose time goes mostly on reading keys. It gives general.cuh's bits.
//
// Each block works through its list from jobs.cuh, and holds the queries of the rows that share a job's keys. Each warp
// streams 16 keys at a time through a ring of its own, so no warp waits for another's memory. The keys are the first
// that the L2 cache evicts, which leaves it to the scores.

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

constexpr int DEPTH = 2;  // of a warp's ring; a deeper one only lengthens the memory's queues
constexpr int LAUNCH_STEPS = 3;  // selection takes this long to start
static_assert(DECODE_WARPS % 4 == 0 && WARP_KEYS == 16, "a warpgroup multiplies 64 keys");

struct alignas(16) Token {
  float* scores;
  int end;
};

struct Shared {
  uint8_t queries[HELD_VECTORS * DIM];
  uint8_t keys[DECODE_WARPS][DEPTH][WARP_KEYS * DIM];
  float scales[DECODE_WARPS][DEPTH][WARP_KEYS];
  float weights[HELD_VECTORS];
  Token tokens[HELD_VECTORS / TILE_VECTORS][2];  // for each half of a tile
  Mbarrier filled[DECODE_WARPS][DEPTH];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// A thread copies 16 bytes of each tile. The columns are dealt so that lane i of each four receives the products of
// chain i: the even or the odd of 32 heads, as general/scorer.cuh adds them up.
DEVICE void fetch_queries(const Arguments& args, const int* rows, int count) {
  static_assert(16 * DECODE_THREADS == TILE_VECTORS * DIM);
  const int own = threadIdx.x / 8, chunk = threadIdx.x % 8, chain = own / 32 * 2 + own % 2, link = own % 32 / 2;
  const int column = link / 2 * 8 + chain * 2 + link % 2;
  const int listed = rows[min(lane_index(), count - 1)];
#pragma unroll 1
  for (int tile = 0; tile * TILE_TOKENS < count; ++tile) {
    const int token = tile * TILE_TOKENS + own / HEADS, vector = tile * TILE_VECTORS;
    const int source = __shfl_sync(ALL_LANES, listed, token) * HEADS + own % HEADS;
    cp_async_16(shared().queries + (vector + column) * DIM + 16 * (chunk ^ column % 8), args.q + source * DIM + 16 * chunk);
    if (chunk == 0) cp_async_4(&shared().weights[vector + link / 4 * 16 + 4 * chain + link % 4], args.weights + source);
  }
  if (threadIdx.x < HELD_TOKENS) {
    Token* halves = shared().tokens[0] + threadIdx.x * 2 / TILE_TOKENS;
    halves[0] = {args.out + listed * args.out_stride, threadIdx.x < count ? scored_keys(args, listed) : 0};
    if (TILE_TOKENS == 1) halves[1] = {};
  }
}

struct Place {
  const uint8_t* keys;
  const float* scales;
};

DEVICE Place locate(const Arguments& args, int listed_page, uint32_t offset) {
  const uint32_t page = min(max(listed_page, 0), args.pages - 1);
  return {args.keys + page * args.key_page_stride + offset * DIM, args.scales + page * args.scale_page_stride + offset};
}

DEVICE void fetch_keys(Place place, int warp, int stage) {
  Mbarrier& filled = shared().filled[warp][stage];
  filled.arrive_expect_tx(WARP_KEYS * (DIM + 4));
  cp_async_bulk_evict_first(shared().keys[warp][stage], place.keys, WARP_KEYS * DIM, filled);
  cp_async_bulk_evict_first(shared().scales[warp][stage], place.scales, WARP_KEYS * 4, filled);
}

// The keys lie as in their page, where eight rows of a fragment would share their banks. So each pair of keys reads its
// steps in another order, and the lanes put them back.
DEVICE void take_keys(uint32_t (&keys)[4][4], const uint8_t* stored) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 0; step < 4; ++step)
    ldmatrix_x4(keys[step], stored + lane % 16 * DIM + 32 * (step ^ lane / 2 % 4) + lane / 16 * 16);
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool swapped = lane / 8 & distance;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i / 4 & distance) continue;
      const uint32_t low = keys[i / 4][i % 4], high = keys[i / 4 + distance][i % 4];
      keys[i / 4][i % 4] = swapped ? high : low, keys[i / 4 + distance][i % 4] = swapped ? low : high;
    }
  }
}

// Scores a warp's keys, of which the lane writes `key`, against a tile of the queries.
DEVICE void score_tile(const uint32_t (&keys)[4][4], float scale, int key, int to_sample, int tile) {
  const int lane = lane_index();
  float products[32], chains[2] = {};
  wgmma_async(products, keys, shared().queries + tile * TILE_VECTORS * DIM);
  alignas(16) float weights[16];
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    *reinterpret_cast<float4*>(weights + i) =
        *reinterpret_cast<const float4*>(&shared().weights[tile * TILE_VECTORS + 4 * i + lane % 4 * 4]);
  const Token token = shared().tokens[tile][lane % 4 / 2];
  float* out = opaque(token.scores + key);
  wgmma_wait<0>(products);
#pragma unroll
  for (int i = 0; i < 32; ++i)
    chains[i / 2 % 2] = fmaf(relu(products[i]), weights[i / 4 * 2 + i % 2], chains[i / 2 % 2]);
  float sum = (lane % 2 ? chains[1] : chains[0]) + __shfl_xor_sync(ALL_LANES, lane % 2 ? chains[0] : chains[1], 1);
  if (TILE_TOKENS == 1) sum += __shfl_xor_sync(ALL_LANES, sum, 2);
  if (key < token.end) *out = sum * scale;
  if (key < token.end & to_sample != 0) out[to_sample] = sum * scale;
}

// Takes `job.steps` of keys past `count` rows. The ring has taken `turns` steps before.
DEVICE void score_rows(const Arguments& args, const Job& job, const int* rows, int count, uint32_t turns, bool is_last) {
  const int warp = warp_index(), lane = lane_index(), first_key = job.first_step * STEP_KEYS + warp * WARP_KEYS;
  const int* table = args.block_table + job.request * args.table_width;
  // Each lane fetches one step in 32, and looks its page up well before. Past the row's end, it takes the last keys.
  const auto position = [&](int step) {
    return uint32_t(args.first_key + min(first_key + (step + lane) * STEP_KEYS, (job.end - 1) & -WARP_KEYS));
  };
  uint32_t next_page, next_offset;
  const auto look_up = [&](int step) {
    next_page = table[position(step) / args.page_keys], next_offset = position(step) % args.page_keys;
  };
  look_up(0);
  Place place;
  const auto fetch = [&](int step) {
    if (step % 32 == 0) place = locate(args, next_page, next_offset);
    if (step % 32 == 16) look_up(step + 16);
    __syncwarp();
    if (step < job.steps && step % 32 == lane) fetch_keys(place, warp, (turns + step) % DEPTH);
  };
  __syncthreads();
  fetch_queries(args, rows, count);
#pragma unroll
  for (int step = 0; step < DEPTH; ++step) fetch(step);
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < job.steps; ++step) {
    const int stage = (turns + step) % DEPTH, own = lane / 4 + lane % 2 * 8;
    shared().filled[warp][stage].wait((turns + step) / DEPTH % 2);
    const float scale = shared().scales[warp][stage][own];
    uint32_t keys[4][4];
    take_keys(keys, shared().keys[warp][stage]);
    const int key = first_key + step * STEP_KEYS + own, to_sample = distance_to_sample(args, key);
    score_tile(keys, scale, key, to_sample, 0);
    fetch(step + DEPTH);  // no sooner: a copy can overtake reads whose results have not been used
    if (is_last && step + LAUNCH_STEPS >= job.steps) pdl_trigger();
#pragma unroll 1
    for (int tile = 1; tile * TILE_TOKENS < count; ++tile) score_tile(keys, scale, key, to_sample, tile);
  }
}

}  // namespace scoring::decode

EXPORT_SHARED_SIZE(score_decodes, scoring::decode::Shared);

// It takes pages of a multiple of WARP_KEYS that start on 16 bytes. Its registers leave room for a block of selection.
KERNEL_WITHIN(96) score_decodes(const scoring::Arguments args) {
  using namespace scoring;
  using namespace decode;
  if (lane_index() < DEPTH) shared().filled[threadIdx.x / 32][lane_index()].init(1);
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
      score_rows(args, own, sorted_rows(args) + job.first + pass * each, uniform(min(each, job.rows - pass * each)), turns,
                 !place && turn == stop_turn);
      turns += own.steps;
    }
  } while (place);
}
