// Scores rows of which few share a request, where the time goes on reading keys. It gives general.cuh's bits.
//
// Each block takes an equal share of the keys, and holds the queries that see them. Each warp streams 16 keys at a time
// through a ring of its own, so no warp waits for another's memory. The keys are the first that the L2 cache evicts,
// which leaves it to the scores.

#pragma once

#include "include/ptx/async_copy.cuh"
#include "include/ptx/dependent_launch.cuh"
#include "include/ptx/numbers.cuh"
#include "include/ptx/thread.cuh"
#include "include/ptx/wgmma.cuh"
#include "include/shared_size.cuh"
#include "include/warps.cuh"
#include "scoring/launch.cuh"  // generated from launch.py
#include "scoring/rows.cuh"

namespace scoring::decode {

constexpr int WARPS = DECODE_THREADS / 32, STEP_KEYS = WARPS * WARP_KEYS;
constexpr int DEPTH = 2;  // of a warp's ring; a deeper one only lengthens the memory's queues
constexpr int TILE_VECTORS = 64, TILE_TOKENS = TILE_VECTORS / HEADS, HELD_TOKENS = HELD_VECTORS / HEADS;
static_assert(WARPS % 4 == 0 && WARP_KEYS == 16, "a warpgroup multiplies 64 keys");

// Adjacent rows of a request are scored together, in the steps of the last, which sees the most keys.
struct alignas(16) Row {
  int end, request, steps_before, steps;
};

struct Shared {
  uint8_t queries[HELD_VECTORS * DIM];
  uint8_t keys[WARPS][DEPTH][WARP_KEYS * DIM];
  float scales[WARPS][DEPTH][WARP_KEYS];
  float weights[HELD_VECTORS];
  Row rows[DECODE_THREADS];
  Mbarrier filled[WARPS][DEPTH];
  int warp_sums[32];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// A thread copies 16 bytes of each tile. The columns are dealt so that lane i of each four receives the products of
// chain i: the even or the odd of 32 heads, as general.cuh adds them up.
DEVICE void fetch_queries(const Arguments& args, int first_row, int rows) {
  static_assert(16 * DECODE_THREADS == TILE_VECTORS * DIM);
  const int own = threadIdx.x / 8, chunk = threadIdx.x % 8, chain = own / 32 * 2 + own % 2, link = own % 32 / 2;
  const int column = link / 2 * 8 + chain * 2 + link % 2;
  const uint8_t* q = args.q + (first_row * HEADS * DIM + 16 * threadIdx.x);
  const float* weights = args.weights + (first_row * HEADS + own);
#pragma unroll
  for (int vector = 0; vector < HELD_VECTORS; vector += TILE_VECTORS) {
    if (vector + own >= rows * HEADS) break;
    cp_async_16(shared().queries + (vector + column) * DIM + 16 * (chunk ^ column % 8), q + vector * DIM);
    if (chunk == 0) cp_async_4(&shared().weights[vector + 16 * chain + link], weights + vector);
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

// Scores a warp's keys, of which the lane writes `key`, against each tile of the queries.
DEVICE void score_tiles(const Arguments& args, const uint32_t (&keys)[4][4], float scale, int key, int first_row,
                        int stop_row) {
  const int lane = lane_index(), token = lane % 4 / 2, to_sample = distance_to_sample(args, key);
#pragma unroll 1
  for (int vector = 0, row = first_row; row < stop_row; vector += TILE_VECTORS, row += TILE_TOKENS) {
    float products[32], chains[2] = {};
    wgmma_async(products, keys, shared().queries + vector * DIM);
    alignas(16) float weights[16];
#pragma unroll
    for (int i = 0; i < 16; i += 4)
      *reinterpret_cast<float4*>(weights + i) =
          *reinterpret_cast<const float4*>(&shared().weights[vector + lane % 4 * 16 + i]);
    const int end = shared().rows[min(row + token, stop_row - 1)].end;
    float* out = opaque(args.out + (row + token) * args.out_stride + key);
    wgmma_wait<0>(products);
#pragma unroll
    for (int i = 0; i < 32; ++i)
      chains[i / 2 % 2] = fmaf(relu(products[i]), weights[i / 4 * 2 + i % 2], chains[i / 2 % 2]);
    float sum = (lane % 2 ? chains[1] : chains[0]) + __shfl_xor_sync(ALL_LANES, lane % 2 ? chains[0] : chains[1], 1);
    if (TILE_TOKENS == 1) sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    const bool real = token < TILE_TOKENS & row + token < stop_row & key < end;
    if (real) *out = sum * scale;
    if (real & to_sample != 0) out[to_sample] = sum * scale;
  }
}

// Scores `steps` of the keys that `last` sees, from `first_step`. The ring has taken `turns` steps before.
DEVICE void score_rows(const Arguments& args, int first_row, int stop_row, Row last, int first_step, int steps,
                       uint32_t turns) {
  const int warp = warp_index(), lane = lane_index(), first_key = first_step * STEP_KEYS + warp * WARP_KEYS;
  const int* table = args.block_table + last.request * args.table_width;
  // Each lane fetches one step in 32, and looks its page up well before. Past the row's end, it takes the last keys.
  const auto position = [&](int step) {
    return uint32_t(args.first_key + min(first_key + (step + lane) * STEP_KEYS, (last.end - 1) & -WARP_KEYS));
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
    if (step < steps && step % 32 == lane) fetch_keys(place, warp, (turns + step) % DEPTH);
  };
  __syncthreads();
  fetch_queries(args, first_row, stop_row - first_row);
#pragma unroll
  for (int step = 0; step < DEPTH; ++step) fetch(step);
  cp_async_wait_all();
  fence_proxy_async();
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const int stage = (turns + step) % DEPTH, own = lane / 4 + lane % 2 * 8;
    shared().filled[warp][stage].wait((turns + step) / DEPTH % 2);
    const float scale = shared().scales[warp][stage][own];
    uint32_t keys[4][4];
    take_keys(keys, shared().keys[warp][stage]);
    score_tiles(args, keys, scale, first_key + step * STEP_KEYS + own, first_row, stop_row);
    fetch(step + DEPTH);  // no sooner: a copy can overtake reads whose results have not been used
  }
}

}  // namespace scoring::decode

EXPORT_SHARED_SIZE(score_decodes, scoring::decode::Shared);

// It takes a row for each thread at most, and pages of a multiple of WARP_KEYS that start on 16 bytes. Its registers
// leave room for a block of selection.
KERNEL_WITHIN(96) score_decodes(const scoring::Arguments args) {
  using namespace scoring;
  using namespace decode;
  if (lane_index() < DEPTH) shared().filled[threadIdx.x / 32][lane_index()].init(1);
  fence_proxy_async();
  pdl_wait_and_trigger();
  prefetch_table(args);
  const int row = threadIdx.x, end = scored_keys(args, row), next_end = scored_keys(args, row + 1);
  const int request = args.request_ids[min(row, args.rows - 1)];
  const int next_request = args.request_ids[min(row + 1, args.rows - 1)];
  const bool is_last = request != next_request || next_end < end;
  const int steps = is_last ? ceil_div(end, STEP_KEYS) : 0;
  const Prefix prefix = prefix_in_block(steps, shared().warp_sums);
  shared().rows[row] = {end, request, prefix.before, steps};
  const int from = share_start(prefix.total, blockIdx.x), to = share_start(prefix.total, blockIdx.x + 1);
  if (from == to) return;
  uint32_t turns = 0;
#pragma unroll 1
  for (int last_row = uniform(__syncthreads_count(prefix.before + steps <= from)), done = from; done < to; ++last_row) {
    const Row last = shared().rows[last_row];
    if (!last.steps) continue;
    int first_row = last_row;
    while (first_row && shared().rows[first_row - 1].end && !shared().rows[first_row - 1].steps) --first_row;
    const int stop = min(last.steps_before + last.steps, to);
#pragma unroll 1
    for (; first_row <= last_row; first_row += HELD_TOKENS, turns += stop - done)
      score_rows(args, first_row, min(first_row + HELD_TOKENS, last_row + 1), last, done - last.steps_before,
                 stop - done, turns);
    done = stop;
  }
}
